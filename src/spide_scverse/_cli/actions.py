"""What `spide run` and `spide report` take, and what they do."""

import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import pandas as pd
from anndata import AnnData

from spide_scverse import get, tl
from spide_scverse._cli import files, options, spreadsheets
from spide_scverse._cli.options import add_options, given, keywords
from spide_scverse._data.checks.arguments import check_share, check_whole
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._messages import require_known
from spide_scverse._report.contents import NICHE_TESTS, TESTS, result_tables
from spide_scverse._report.page import report
from spide_scverse._report.retested import stored_checks
from spide_scverse._report.staging import staged
from spide_scverse.tl._calibrate import Null

ANALYSIS, REPORT, WORKBOOK = "analysis.h5ad", "report.html", "tables.xlsx"
TABLES = (
    "summary",
    *TESTS,
    *(f"{test}_{more}" for test in NICHE_TESTS for more in ("genes", "sensitivity")),
    "excluded",
)
OUTPUTS = (ANALYSIS, REPORT, WORKBOOK, *(f"{name}.csv" for name in TABLES))
COMMON = ("layer", "size_key", "n_jobs", "table_key", "key")


def describe_run(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="An h5ad file, or a zarr store with a SpatialData or an AnnData.")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="Where to write the results.")
    parser.add_argument("--tables", choices=("csv", "xlsx"), default="csv", help="The tables' format. Default: csv.")
    _describe_files(parser)
    niches = parser.add_argument_group("niches (tl.niches)")
    niches.add_argument("--one-section", action="store_true", help="All cells lie in one section: no --library-key.")
    add_options(niches, tl.niches, COMMON)
    add_options(parser.add_argument_group("model (tl.fit)"), tl.fit, {*keywords(tl.niches), "client"} - set(COMMON))
    tests = parser.add_argument_group("tests (tl.test)")
    add_options(tests, tl.test, keywords(tl.fit))
    tests.add_argument(
        "--test-min-samples", type=int, metavar="NUMBER", help="Test only types with this many patients."
    )
    checks = parser.add_argument_group("checks")
    checks.add_argument("--calibrate", choices=get_args(Null), help="Run the tests on data shuffled under this null.")
    checks.add_argument("--runs", dest="n", type=int, default=SUPPRESS, help="The shuffles. Default: 10.")
    add_options(checks, tl.calibrate, {*keywords(tl.fit), "null", "n"})
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "TEXT"}
    checks.add_argument(
        "--sensitivity", action="store_true", help="Retest calls without each patient, and by bandwidth."
    )
    checks.add_argument("--sensitivity-within", help="Also retest them within each of these columns.", **columns)
    checks.add_argument("--sensitivity-covariates", help="Also retest them adjusted for these columns.", **columns)
    pairs = parser.add_argument_group("proximity (tl.proximity)")
    pairs.add_argument(
        "--proximity", action="store_true", help="Also test which types lie together, by the same design."
    )
    pairs.add_argument("--proximity-within", metavar="TEXT", help="Do so within this column's tissue domains.")
    add_options(parser.add_argument_group("report"), report, COMMON)


def describe_report(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="An h5ad file or a zarr store that holds an analysis.")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="The HTML file to write.")
    _describe_files(parser)
    add_options(parser, report)


def _describe_files(parser: ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="Replace earlier output. The input is never replaced.")
    parser.add_argument("--backed", action="store_true", help="Leave the X of an h5ad file on disk.")


def do_run(asked: Mapping[str, Any]) -> None:
    out, key = asked["out"], asked.get("key", "spide")
    asked = _checked(asked)
    files.check_outputs(asked["input"], [out / name for name in OUTPUTS], asked["overwrite"])
    with staged(out) as stage:
        data = files.read(asked["input"], asked["backed"])
        _analyse(data, asked)
        adata = resolve_table(data, asked.get("table_key"))
        report(data, stage / REPORT, **given(report, asked))
        if asked["tables"] == "csv":
            spreadsheets.write_csv(_all_tables(adata, key), stage)
        else:
            spreadsheets.write_excel(_all_tables(adata, key), stage / WORKBOOK)
        adata.write_h5ad(stage / ANALYSIS)
        adata.file.close()
        # An earlier run's table would pass for one of this run's.
        for name in OUTPUTS:
            if not (stage / name).exists():
                (out / name).unlink(missing_ok=True)


def do_report(asked: Mapping[str, Any]) -> None:
    files.check_outputs(asked["input"], [asked["out"]], asked["overwrite"])
    report(files.read(asked["input"], asked["backed"]), asked["out"], **given(report, asked))


def _checked(asked: Mapping[str, Any]) -> dict[str, Any]:
    """In the library's forms. What only a late step would refuse is refused now, before the fit."""
    if asked["one_section"] == ("library_key" in asked):
        raise ValueError("Name the column with the sections in --library-key, or pass --one-section, but not both.")
    if not asked["calibrate"] and asked.keys() & {"n", "strata", "rng"}:
        raise ValueError("--runs, --strata and --rng are for --calibrate. Pass that too, or leave them out.")
    check_share(fdr=asked.get("fdr"))
    check_whole(0, n_top=asked.get("n_top"), rng=asked.get("rng"))
    check_whole(1, runs=asked.get("n"))
    check_whole(2, test_min_samples=asked["test_min_samples"])
    readers: dict[str, Any] = {"merge": options.merged, "ligands": options.ligands}
    return {
        "library_key": None,
        "progress": sys.stderr.isatty(),
        **asked,
        **{name: read(asked[name]) for name, read in readers.items() if name in asked},
    }


def _analyse(data: Data, asked: Mapping[str, Any]) -> None:
    within, covariates = asked["sensitivity_within"] or [], asked["sensitivity_covariates"] or []
    obs = resolve_table(data, asked.get("table_key")).obs
    for name in ("sensitivity_within", "sensitivity_covariates"):
        require_known(asked[name] or [], obs.columns, name, "the columns of obs")
    tl.niches(data, **given(tl.niches, asked))
    if asked["proximity"] or asked["proximity_within"]:
        tl.proximity(data, **given(tl.proximity, asked) | {"within": asked["proximity_within"]})
    tl.fit(data, **given(tl.fit, asked))
    tl.test(data, **given(tl.test, asked) | {"min_samples": asked["test_min_samples"]})
    if asked["calibrate"]:
        tl.calibrate(data, null=asked["calibrate"], **given(tl.calibrate, asked))
    if asked["sensitivity"] or within or covariates:
        tl.sensitivity(data, **given(tl.sensitivity, {**asked, "within": within, "covariates": covariates}))


def _all_tables(adata: AnnData, key: str) -> dict[str, pd.DataFrame]:
    tables = result_tables(adata, key)
    for test in store.read_results(adata, key).tables:
        tables[f"{test}_genes"] = get.results(adata, test=test, level="gene", key=key)
    tables |= {f"{test}_sensitivity": checks for test, checks in stored_checks(adata, key).items()}
    summary = pd.DataFrame(get.summary(adata, key=key)).reset_index()
    return {"summary": summary, **tables, "excluded": get.excluded(adata, key=key)}


COMMANDS = {"run": (describe_run, do_run), "report": (describe_report, do_report)}
