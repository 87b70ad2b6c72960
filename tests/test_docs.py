"""What the README, the docstrings and the notebooks show must run."""

import doctest
import inspect
import json
import re
from operator import attrgetter
from pathlib import Path

import pytest
from helpers import analyse, assert_same_results, simulate
from matplotlib import pyplot

import spide_scverse as spide

ROOT = Path(__file__).parents[1]
MODULES = [name for name in spide.__all__ if name != "report"]
PUBLIC = [f"{module}.{name}" for module in MODULES for name in getattr(spide, module).__all__] + ["report"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def run_first_example(path, **names):
    exec(re.findall(r"```python\n(.*?)```", (ROOT / path).read_text("utf-8"), re.DOTALL)[0], names)
    return names


def run_notebook(name, **parameters):
    names = {}
    for cell in json.loads((ROOT / "notebooks" / f"{name}.ipynb").read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            names |= parameters
    return names


@pytest.fixture(scope="module")
def toy():
    adata = run_first_example("README.md")["adata"]
    spide.tl.calibrate(adata, n=1, rng=0, progress=False)
    return adata


def test_the_readme_example_finds_planted_effects(toy):
    calls = spide.get.results(toy, fdr=0.05)
    assert (
        len(calls.merge(toy.uns["truth"], on=["gene", "index_type", "niche_type", "contrast"])) >= 0.8 * len(calls) > 5
    )


def test_the_margins_example():
    assert run_first_example("docs/margins-and-ligands.md", spide=spide)["found"]["niche_type"].nunique() == 2


def test_the_planning_example():
    assert len(run_first_example("docs/planning.md", spide=spide)["found"]) > 5


@pytest.mark.parametrize("name", PUBLIC)
def test_each_function_is_documented_with_an_example_that_runs(name, toy):
    examples = doctest.DocTestParser().get_examples(attrgetter(name)(spide).__doc__)
    source = "".join(example.source for example in examples)
    assert f"spide.{name}(" in source and f"    {name}\n" in (ROOT / "docs/api.md").read_text("utf-8")
    exec(source.replace("n=20", "n=2"), {"spide": spide, "adata": toy.copy()})


@pytest.mark.parametrize("name", PUBLIC)
def test_each_parameter_is_described_once(name):
    function = attrgetter(name)(spide)
    described = inspect.getdoc(function).partition("Parameters\n----------\n")[2].partition("Returns\n")[0]
    assert sorted(", ".join(re.findall(r"^\w.*", described, re.MULTILINE)).replace(",", "").split()) == sorted(
        inspect.signature(function).parameters
    )


def test_the_cohort_notebook():
    names = run_notebook("cohort")
    assert len(names["calls"].merge(names["planted"], on=names["triplet"])) >= 8


def test_the_real_data_notebook():
    simulate(n_samples=5).write_h5ad("small.h5ad")
    assert run_notebook("real_data", PATH="small.h5ad", NULL_RUNS=2)["best"]["qvalue"] < 0.05


def test_the_spots_notebook():
    names = run_notebook("spots")
    assert len(names["calls"].merge(names["planted"], on=names["triplet"])) >= 0.8 * len(names["calls"]) > 4


def test_the_margin_notebook():
    adata = simulate(n_samples=2, n_cells=4000)
    adata[adata.obs["section"] == "P00-1"].copy().write_h5ad("one.h5ad")
    Path("pairs.csv").write_text("ligand,receptor\ngene_0,gene_1\ngene_2,gene_3\n")
    names = run_notebook("margin_and_ligands", PATH="one.h5ad", RESOURCE="pairs.csv", TUMOUR="type_0")
    assert len(names["margin"]) > 100


def test_the_one_section_notebook(capsys):
    run_notebook("one_section")
    (_, wilcoxon_false), (true, false) = re.findall(r"(\d+) true calls, (\d+) false", capsys.readouterr().out)
    assert int(wilcoxon_false) > 50 and int(false) <= 2 and int(true) >= 10


@pytest.mark.parametrize("dense", [False, True])
def test_the_zarr_example(adata, clean, dense):
    adata.X = adata.X.toarray() if dense else adata.X
    adata.write_zarr("cohort.zarr")
    assert_same_results(analyse(run_first_example("docs/large-data.md")["adata"]), clean)
