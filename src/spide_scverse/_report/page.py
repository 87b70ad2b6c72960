from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData
from jinja2 import Environment, PackageLoader, StrictUndefined

from spide_scverse import get
from spide_scverse._data.checks.arguments import check_share, check_whole
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented
from spide_scverse._report import digests, pictures, retested
from spide_scverse._report.call_tables import call_tables
from spide_scverse._report.contents import NICHE_TESTS, result_tables
from spide_scverse._report.staging import staged
from spide_scverse._report.top_calls import top_calls
from spide_scverse._report.vocabulary import Words, number


@documented(after="tl.test")
def report(
    data: Data,
    path: str | PathLike[str],
    *,
    title: str = "Niche-dependent expression",
    fdr: float = 0.05,
    n_top: int = 4,
    layer: str | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Write the analysis as one HTML file, which opens in any browser with no network.

    It has the design, what was left out and why, calibration, the map of pairs, tables of calls that sort and filter,
    the evidence behind the top calls, a key to the columns and a methods paragraph. Whatever else is stored under
    `key`, such as nulls or gene sets, is shown too.

    Parameters
    ----------
    path
        The file to write, ending in `.html`.
    title
        The report's heading.
    n_top
        The calls of each niche test whose patients are drawn. Only these read the counts; where the counts have changed
        since the fit, the report says so in their place.

    Returns
    -------
    None. Replaces any file at `path` once the whole report is ready, and leaves the object as it was.

    Examples
    --------
    >>> spide.report(adata, "report.html", title="The toy cohort", n_top=1)
    """
    adata, path = resolve_table(data, table_key), Path(path)
    check_share(fdr=fdr)
    check_whole(0, n_top=n_top)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise ValueError(f"The report is one HTML file, and {path} is not. Name one, such as report.html.")
    with staged(path.parent) as stage:
        page = _templates().get_template("page.html").render(_parts(adata, key, fdr, n_top, layer), title=title)
        (stage / path.name).write_text(page, "utf-8")


def _parts(adata: AnnData, key: str, fdr: float, n_top: int, layer: str | None) -> dict[str, Any]:
    tables, fit = result_tables(adata, key), store.read_fit(adata, key)
    niches, info = store.read_niche_info(adata, key), store.read_fit_info(adata, key)
    options, summary = store.read_results(adata, key).options, get.summary(adata, key=key)
    checks = retested.stored_checks(adata, key)
    tables |= {test: retested.with_verdicts(tables[test], own) for test, own in checks.items()}
    calls = {test: table[table["qvalue"] <= fdr] for test, table in tables.items()}
    of_niches = {test: calls[test] for test in NICHE_TESTS if test in calls}
    words = Words.of(niches, info.settings, any(note.kind == "spatial blocks" for note in info.notes))
    shown, types = call_tables(tables, fdr), digests.by_type(summary, of_niches)
    return {
        "version": version("spide_scverse"),
        "fdr": fdr,
        # The object may have been cut down since the fit.
        "n_rows": int(niches.fingerprint.partition(":")[0]),
        "fit": fit,
        "niches": niches,
        "settings": info.settings,
        "options": options,
        "words": words,
        "notes": summary.attrs["notes"],
        "findings": digests.findings(tables, calls, fit, summary),
        "by_type": types,
        "left_out": digests.reasons(adata, key, list(tables)),
        "nulls": digests.null_runs(adata, key),
        "arguments": digests.arguments(adata, key),
        "tables": shown,
        "glossary": words.glossary([*types, *(name for table in shown.values() for name in table["columns"])]),
        "inflation": pictures.inflation(adata, key, list(of_niches)),
        "maps": pictures.maps(adata, key, calls, fdr),
        "checks": {test: retested.outcomes(calls[test], checks[test]) for test in of_niches if test in checks},
        "top": top_calls(adata, key, of_niches, n_top, layer),
    }


def _templates() -> Environment:
    loader = PackageLoader("spide_scverse._report")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters["number"], templates.tests["known"] = number, pd.notna
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return templates
