"""Install the last commit from a wheel and from a git URL, and compare each command's results with the library's.

    python benchmarks/installed.py

Each install is in a new environment outside the checkout. It borrows this one's dependencies, but not its package.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import anndata as ad
import pandas as pd

import spide_scverse as spide

ROOT = Path(__file__).resolve().parents[1]
OPTIONS = "--cluster-key cell_type --library-key section --sample-key patient --condition response --no-progress"


def run(*command, cwd):
    # Without PYTHONPATH, which could point into the checkout.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=cwd, env=environment, text=True).strip()


with tempfile.TemporaryDirectory() as name:
    scratch, adata = Path(name), spide.datasets.toy()
    adata.write_h5ad(scratch / "toy.h5ad")
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section")
    spide.tl.fit(adata, sample_key="patient", condition="response", progress=False)
    spide.tl.test(adata)

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=scratch)
    url = f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT)}"
    for kind, source in {"wheel": next(scratch.glob("*.whl")), "git": url}.items():
        home = scratch / kind
        venv.create(home)
        paths = {name: Path(path) for name, path in sysconfig.get_paths("venv", {"base": home}).items()}
        python, command = paths["scripts"] / "python", paths["scripts"] / "spide"
        run(sys.executable, "-m", "pip", "--python", home, "install", "--quiet", "--no-deps", source, cwd=scratch)
        (paths["purelib"] / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        found = run(python, "-c", "import spide_scverse; print(spide_scverse.__file__)", cwd=scratch)
        assert Path(found).is_relative_to(home), found

        run(command, "run", "toy.h5ad", "--out", home / "out", *OPTIONS.split(), cwd=scratch)
        run(command, "report", home / "out/analysis.h5ad", "--out", home / "again.html", cwd=scratch)
        stored = ad.read_h5ad(home / "out/analysis.h5ad")
        for test in ("condition", "pooled"):
            expected = spide.get.results(adata, test=test)
            pd.testing.assert_frame_equal(spide.get.results(stored, test=test), expected, check_exact=True)
            table = pd.read_csv(home / f"out/{test}.csv")
            assert table["qvalue"].tolist() == expected["qvalue"].tolist()
        assert (home / "again.html").read_bytes() == (home / "out/report.html").read_bytes()
        print(f"{kind}: {len(expected):,} triplets in each test equal the library's; both commands give one report")
