"""The size of the report of 30 types and a million triplets in each test: python benchmarks/report_size.py [FOLDER]"""

import sys
import tempfile
import time
from pathlib import Path

import spide_scverse as spide

folder = Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp())
adata = spide.datasets.simulate(
    n_samples=8, n_cells=6000, n_types=30, n_genes=1250, n_pooled=300, n_condition=300, effect=0.6, mean_count=2, rng=0
)
spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
spide.tl.fit(adata, sample_key="patient", condition="condition", progress=False)
spide.tl.test(adata)

# At a rate of 1 every row is a call, which is the most that a report can be asked to hold.
for fdr in (0.05, 1):
    path, start = folder / f"fdr_{fdr}.html", time.process_time()
    spide.report(adata, path, fdr=fdr)
    print(f"{path}: {path.stat().st_size / 1e6:.2f} MB in {time.process_time() - start:.0f} CPU-seconds")
    for test in ("condition", "pooled"):
        qvalue = spide.get.results(adata, test=test)["qvalue"]
        print(f"  {test}: {len(qvalue):,} triplets, {(qvalue <= fdr).sum():,} calls")
