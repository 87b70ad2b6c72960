"""The pages that a new reader meets first must agree with the package."""

import re
from pathlib import Path

import pytest

import spide_scverse as spide

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(scope="module")
def first_example():
    names = {}
    exec(re.findall(r"```python\n(.*?)```", (DOCS / "start.md").read_text("utf-8"), re.DOTALL)[0], names)
    return names


def test_the_toy_row_is_the_one_that_the_manual_reads(first_example):
    row = first_example["calls"].iloc[0]
    text = " ".join((DOCS / "results.md").read_text("utf-8").replace("−", "-").split())
    quoted = re.search(r"(gene_\d+) in T cells .*? of (\S+) in non-responders and (\S+) in .*? is (\S+):", text)
    assert (row["gene"], row["index_type"], row["niche_type"]) == (quoted[1], "T cell", "Fibroblast")
    slopes = row[["slope_reference", "slope_other", "estimate"]].tolist()
    assert slopes == pytest.approx([float(number) for number in quoted.groups()[1:]], abs=0.02)


@pytest.mark.parametrize("test", ["condition", "pooled", "celltype", "overall"])
def test_every_column_is_explained(first_example, test):
    explained = set(re.findall(r"`(\w+)`", (DOCS / "results.md").read_text("utf-8")))
    assert set(spide.get.results(first_example["adata"], test=test)) <= explained
