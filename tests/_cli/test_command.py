"""The command gives the library's results, and is careful with files."""

import inspect
import os
import re
import signal
import subprocess
import sys
import zipfile
from argparse import ArgumentParser
from pathlib import Path

import anndata as ad
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hatchling.builders.wheel import WheelBuilder
from helpers import analyse, assert_same_results, simulate

import spide_scverse as spide
from spide_scverse._cli import actions, spreadsheets
from spide_scverse._cli.command import main
from spide_scverse._report import pictures

DESIGN = "--cluster-key cell_type --library-key section --sigma 30 --sample-key patient --condition condition"
QUICK = [*DESIGN.split(), "--no-progress", "--n-top", "0"]
LABELS = ["=1+1", "+A1", "-ctrl", "@SUM(A1)", " =1+1", "{=1+1}", "SEPT2", 'γδ T, "naive"']


@pytest.fixture(autouse=True)
def with_the_cohort_on_disk(adata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pictures, "drawn", lambda *_, **__: pictures.Picture("", 1))
    adata.write_h5ad("cohort.h5ad")


def run(*more, source="cohort.h5ad", out="out"):
    main(["run", source, "--out", out, *QUICK, *more])


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_it_runs_from_a_wheel_and_gives_the_librarys_results(clean):
    zipfile.ZipFile(next(WheelBuilder(str(Path(__file__).parents[2])).build(directory="dist"))).extractall("site")
    script = (
        "import importlib.metadata, spide_scverse; print(spide_scverse.__file__);"
        "importlib.metadata.entry_points(group='console_scripts')['spide'].load()()"
    )
    before, command = Path("cohort.h5ad").read_bytes(), ["run", "cohort.h5ad", "--out", "out", *QUICK]
    printed = subprocess.check_output([sys.executable, "-c", script, *command], env=os.environ | {"PYTHONPATH": "site"})
    assert Path(os.fsdecode(printed.strip())).resolve().is_relative_to(Path("site").resolve())
    assert_same_results(ad.read_h5ad("out/analysis.h5ad"), clean)
    table, expected = pd.read_csv("out/condition.csv"), spide.get.results(clean)
    assert table["gene"][:5].tolist() == expected["gene"][:5].tolist() and list(table) == list(expected)
    np.testing.assert_allclose(table["qvalue"], expected["qvalue"], rtol=1e-2)
    assert "<h2>Methods" in Path("out/report.html").read_text("utf-8") and Path("cohort.h5ad").read_bytes() == before


def test_every_argument_is_an_option():
    actions.describe_run(parser := ArgumentParser())
    for step in (spide.tl.niches, spide.tl.fit, spide.tl.test):
        for name in inspect.signature(step).parameters.keys() - {"data", "client"}:
            assert f"--{name.replace('_', '-')}" in parser.format_help().replace(",", " ").split()


def test_options_reach_their_steps_with_counts_on_disk(adata):
    options = "--merge both type_1 type_2 --ligands gene_3=type_0 --reference treated --no-leakage --no-weighted"
    run(*options.split(), "--backed", "--tables", "xlsx", "--key", "k", "--calibrate", "labels", "--runs", "2")
    niches = {"merge": {"both": ["type_1", "type_2"]}, "ligands": {"gene_3": "type_0"}}
    spide.tl.test(analyse(adata, niches, reference="treated", leakage=False), weighted=False)
    stored, sheet = ad.read_h5ad("out/analysis.h5ad"), pd.read_excel("out/tables.xlsx", "condition")
    pd.testing.assert_frame_equal(
        spide.get.results(stored, key="k").drop(columns="empirical_fdp"), spide.get.results(adata)
    )
    np.testing.assert_allclose(sheet["qvalue"], spide.get.results(adata)["qvalue"])
    assert (stored.X != adata.X).nnz == 0

    main(["report", "out/analysis.h5ad", "--out", "again.html", "--key", "k", "--n-top", "0"])
    assert Path("again.html").read_bytes() == Path("out/report.html").read_bytes()


def test_zarr_stores_and_overwriting(adata, clean):
    from spatialdata import SpatialData
    from spatialdata.models import TableModel

    SpatialData(tables={"cells": TableModel.parse(adata), "other": TableModel.parse(adata[:9].copy())}).write("s.zarr")
    run("--table-key", "cells", source="s.zarr")
    assert_same_results(ad.read_h5ad("out/analysis.h5ad"), clean)
    adata.write_zarr("a.zarr")
    Path("out/notes.csv").write_text("the user's own")
    run("--overwrite", "--tables", "xlsx", "--index", "type_0", source="a.zarr")
    assert sorted(os.listdir("out")) == ["analysis.h5ad", "notes.csv", "report.html", "tables.xlsx"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("run cohort.h5ad --out out", "required: .*--sample-key"),
        ("run cohort.h5ad --out out --sample-key patient --cluster-key cell_type", "--one-section"),
        (f"run absent.h5ad --out out {DESIGN}", "absent.h5ad does not exist"),
        (f"run old/report.html --out out {DESIGN}", "not an h5ad file"),
        (f"run cohort.h5ad --out out {DESIGN} --condition conditon", "--condition: .*Did you mean 'condition'"),
        (f"run cohort.h5ad --out out {DESIGN} --fdr 5", "--fdr is a share"),
        (f"run cohort.h5ad --out out {DESIGN} --runs 5", "for --calibrate"),
        (f"run cohort.h5ad --out out {DESIGN} --merge T", "Each --merge"),
        (f"run cohort.h5ad --out old {DESIGN}", "pass --overwrite"),
        (f"run cohort.h5ad --out old/report.html {DESIGN}", "is a file"),
        (f"run old/analysis.h5ad --out old/../old --overwrite {DESIGN}", "would change the input"),
        (f"run old --out old/results {DESIGN}", "would change the input"),
        ("report cohort.h5ad --out cohort.h5ad --overwrite", "would change the input"),
        ("report cohort.h5ad --out new/report.html", "has no analysis"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(command, message, capsys):
    Path("old").mkdir()
    Path("old/report.html").write_text("earlier")
    Path("old/analysis.h5ad").write_bytes(Path("cohort.h5ad").read_bytes())
    before = files()
    with pytest.raises(SystemExit, check=lambda stop: stop.code in (1, 2)):
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"error: .*{message}", line) and files() == before


@pytest.mark.parametrize("ending", ["full disk", "scheduler"])
def test_a_run_that_ends_while_writing_leaves_nothing(ending, monkeypatch):
    def write_half(_, path):
        path.write_text("half")
        if ending == "scheduler":
            signal.raise_signal(signal.SIGTERM)
        raise OSError("No space left on device")

    monkeypatch.setattr(ad.AnnData, "write_h5ad", write_half)
    with pytest.raises(SystemExit, check=lambda stop: stop.code == (143 if ending == "scheduler" else 1)):
        run("--index", "type_0")
    assert os.listdir() == ["cohort.h5ad"]


def test_no_label_becomes_a_formula(monkeypatch):
    labels = [*LABELS, None]
    table = pd.DataFrame({"gene": pd.Categorical(labels), "name": pd.Series(labels, dtype=object), "estimate": -1.5})
    spreadsheets.write_csv({"calls": table}, Path())
    read = pd.read_csv("calls.csv")
    assert read["gene"][:-1].tolist() == read["name"][:-1].tolist() == [*(f"'{one}" for one in LABELS[:5]), *LABELS[5:]]
    assert (read["estimate"] == -1.5).all()

    monkeypatch.setattr(spreadsheets, "SHEET_ROWS", 5)
    spreadsheets.write_excel({"calls": table}, Path("calls.xlsx"))
    rows = [row for sheet in openpyxl.load_workbook("calls.xlsx") for row in sheet.iter_rows(min_row=2)]
    assert [[cell.value for cell in row] for row in rows] == [[label, label, -1.5] for label in labels]
    assert {cell.data_type for row in rows[:-1] for cell in row[:2]} == {"s"}


@pytest.mark.parametrize(
    ("simulated", "options", "said", "unsaid"),
    [
        (
            {"spots": True, "n_cells": 200},
            "--proportions-key proportions --condition condition",
            "spots from (?s:.*) percentage of each cell type",
            "density",
        ),
        (
            {"measure": "intensity"},
            "--cluster-key cell_type --measure intensity --sensitivity",
            "Each protein",
            "binomial",
        ),
        (
            {},
            "--cluster-key cell_type --condition days --event died --proximity",
            "not a hazard ratio",
            "on the condition",
        ),
        (
            {"design": "three_groups"},
            "--cluster-key cell_type --condition condition --contrasts all",
            "treated - combined|combined - treated",
            "Cox",
        ),
    ],
)
def test_other_kinds_of_study_get_their_own_words(simulated, options, said, unsaid):
    adata = simulate(**{"n_samples": 12, "n_cells": 250, "n_genes": 20} | simulated)
    adata.obs["days"], adata.obs["died"] = 10.0 + 7.5 * adata.obs["patient"].cat.codes, True
    adata.write_h5ad("other.h5ad")
    common = "run other.h5ad --out out --library-key section --sample-key patient --no-progress --n-top 0"
    main([*common.split(), *options.split(), "--sigma", "150" if "spots" in simulated else "30"])
    page = Path("out/report.html").read_text("utf-8")
    assert re.search(said, page) and unsaid not in page
    assert Path("out/proximity.csv").exists() == ("--proximity" in options)
