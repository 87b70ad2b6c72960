"""All that `tl.test` makes from the record of a fit."""

from functools import partial

import numpy as np
import pandas as pd

from spide_scverse._model import Fit, Options, Results
from spide_scverse._results.flat_tables import celltype_table, overall_table
from spide_scverse._results.tables import inflation_table, of_test, tier_tables
from spide_scverse._results.testing import run_tests
from spide_scverse._run.threads import torch_threads


def all_results(fit: Fit, options: Options) -> Results:
    tests = run_tests(fit, options)
    by_name = {name: of_test(fit, tests, name) for name in fit.contrasts["test"].unique()}
    flat = {"celltype": partial(celltype_table, fit, options), "overall": partial(overall_table, fit)}
    with torch_threads() as workers:
        pending = {name: workers.submit(table) for name, table in flat.items() if "condition" in by_name}
        tables = workers.map(partial(tier_tables, fit), by_name.values())
        return Results(
            options,
            tables=dict(zip(by_name, tables, strict=True)),
            inflation={name: inflation_table(fit, own, options.min_samples) for name, own in by_name.items()},
            flat={name: table.result() for name, table in pending.items()},
            pvalues=np.array([[one.panel_pvalue for one in test.bandwidths] for test in tests]),
        )


def at_bandwidths(fit: Fit, results: Results, name: str, bandwidths: list[int]) -> dict[str, pd.DataFrame]:
    """The tables of one test for some of the bandwidths, from the p-values that were stored."""
    tests = run_tests(fit, results.options, bandwidths=bandwidths, known=results.pvalues)
    return tier_tables(fit, of_test(fit, tests, name))
