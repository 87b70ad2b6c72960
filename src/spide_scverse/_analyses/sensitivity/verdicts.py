"""Run each check on the calls, and say what each call survives."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from spide_scverse._analyses.resumed import resume
from spide_scverse._analyses.sensitivity.called import Calls, Needed
from spide_scverse._analyses.sensitivity.refit import refitted
from spide_scverse._analyses.sensitivity.retest import COLUMNS, Retest, tested
from spide_scverse._analyses.sensitivity.without_each import without_each
from spide_scverse._arrays import labelled
from spide_scverse._model import Cohort, Fitted, Options, Resources
from spide_scverse._results.columns import ALPHA

TRIPLET = ["gene", "index_type", "niche_type", "contrast"]
CALL = ["test", *TRIPLET]
# Where a check leaves less of a call's estimate, what it removed was most of the call.
MIN_KEPT = 0.5
# From best to worst.
OUTCOMES = ["holds", "untested", "uncertain", "shrinks"]
WITHOUT_EACH = "without each patient"


class Alternative(NamedTuple):
    kind: str
    name: str
    cohort: Cohort


def sensitivity_table(
    fitted: Fitted, options: Options, called: pd.DataFrame, alternatives: Iterable[Alternative], resources: Resources
) -> pd.DataFrame:
    """A row per call and check, call by call. `called` has rows of the triplet tables, with their `test`."""
    if called.empty:
        found = pd.DataFrame(np.empty((0, len(COLUMNS))), columns=COLUMNS)
        checks = [_judged(called, found, "patients", WITHOUT_EACH)]
    else:
        checks = list(_checks(fitted, options, called, alternatives, resources))
    table = pd.concat(checks)
    labels = {name: table[name].astype("str") for name in [*CALL, "check", "kind", "left_out"]}
    table = table.assign(**{name: pd.Categorical(own, own.dropna().unique()) for name, own in labels.items()})
    return table.sort_index(kind="stable", ignore_index=True)


def by_call(table: pd.DataFrame, triplets: pd.DataFrame) -> pd.DataFrame:
    """From one test's checks and its results, a row per call and a column per check."""
    call = table.groupby(TRIPLET, sort=False).ngroup()
    survives = (table["survives"] | (table["kind"] == "bandwidth")).groupby(call).all()
    outcomes = {str(name): own["outcome"].set_axis(call[own.index]) for name, own in table.groupby("check")}
    calls = table[TRIPLET].drop_duplicates(ignore_index=True)
    own = triplets.set_index(TRIPLET)[["sigma", "estimate", "pvalue", "qvalue"]]
    own = own.reindex(pd.MultiIndex.from_frame(calls)).reset_index(drop=True)
    return calls.join(own).assign(survives=survives, **outcomes)


def _checks(
    fitted: Fitted, options: Options, called: pd.DataFrame, alternatives: Iterable[Alternative], resources: Resources
) -> Iterator[pd.DataFrame]:
    fit, calls = fitted.fit, Calls.of(fitted.fit, called)
    needed = Needed.of(fit, calls)
    retest = Retest.of(fit, options, calls, needed)
    stream = resume(fitted, resources, [] if fit.has_spots else np.unique(fit.genes.index[needed.rows]).tolist())
    for kind, name, cohort in alternatives:
        yield _judged(called, retest.under(*refitted(fitted, stream, needed, cohort)), kind, name)

    worst = None
    for names, other in without_each(fitted, stream, needed):
        found = _judged(called, retest.under(other, np.arange(len(needed.rows))), "patients", WITHOUT_EACH, names)
        ranked = pd.concat([worst, found]).sort_values(["outcome", "pvalue"], ascending=False)
        worst = ranked[~ranked.index.duplicated()]
    assert worst is not None
    yield worst

    for bandwidth, sigma in enumerate(fit.sigmas if len(fit.sigmas) > 1 else ()):
        found = tested(fit, options, replace(calls, bandwidth=np.full_like(calls.bandwidth, bandwidth)))
        yield _judged(called.assign(sigma=sigma), found, "bandwidth", f"at {sigma:g} µm")[called["sigma"].notna()]


def _judged(
    called: pd.DataFrame, found: pd.DataFrame, kind: str, name: str, left_out: str | None = None
) -> pd.DataFrame:
    """Another bandwidth is another niche, on another scale, and need not have an effect of the same size."""
    scale, least = ("estimate_per_sd", 0) if kind == "bandwidth" else ("estimate", MIN_KEPT)
    kept = found[scale] / called[scale]
    holds = (found["pvalue"] <= ALPHA) & (kept > least)
    return called[CALL].assign(
        check=name,
        kind=kind,
        survives=holds,
        outcome=labelled(np.select([holds, kept.isna(), kept > MIN_KEPT], [0, 1, 2], 3), OUTCOMES),
        kept=kept,
        sigma=called["sigma"],
        **dict(found.drop(columns="estimate_per_sd")),
        left_out=left_out,
    )
