"""Run the analysis under a shuffle null, and set what it reports beside what was observed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from tqdm import trange

from spide_scverse._arrays import Array, members
from spide_scverse._cells.shuffles import shift_on_torus, shuffle_within
from spide_scverse._fit.driver import fit_cohort
from spide_scverse._fit.stream import Stream
from spide_scverse._model import Calibration, Fit, Options, Results, as_json
from spide_scverse._results.columns import FDR
from spide_scverse._results.tables import of_test
from spide_scverse._results.testing import ContrastTest, run_tests
from spide_scverse._stats.combining import empirical_fdp
from spide_scverse._stats.relabelling import relabelled_contrasts

# Mean counts. P-values fail first in dim genes, whose tails are furthest from normal.
BAND_EDGES = (0.2, 0.5, 2)
BANDS = ("mean below 0.2", "mean 0.2 to 0.5", "mean 0.5 to 2", "mean above 2")
# About where calls are made.
TAIL_P = 1e-4


@dataclass(frozen=True)
class Outcome:
    """What is kept of one contrast in one run."""

    groups: pd.DataFrame  # `by`, `group`, `sigma`, `lambda`, `n_tests`, `n_tail`
    weighted_pvalues: list[Array]  # per band
    any_call: bool


type Run = dict[int, Outcome]  # by contrast


def niche_null(stream: Stream, options: Options, null: str, n: int, rng: np.random.Generator) -> Iterator[Run]:
    """Runs with the niches shuffled between the cells of each section."""
    cohort, plan, quietly = stream.cohort, stream.plan, replace(stream.resources, progress=False)
    for _ in trange(n, desc=f"{null} null", disable=not stream.resources.progress, leave=False):
        if null == "free":
            donor = shuffle_within(rng, cohort.xy, cohort.section * len(cohort.types) + cohort.cell_type)
        else:
            donor = shift_on_torus(rng, cohort.xy, cohort.section)
        index = [replace(one, cells=one.cells.with_niches_of(cohort, donor)) for one in plan.index]
        fit = fit_cohort(replace(stream, plan=replace(plan, index=index), resources=quietly))
        yield {test.contrast: _outcome(fit, test) for test in run_tests(fit, options, quietly.n_jobs)}


def label_null(stream: Stream, options: Options, stratum: Array, n: int, rng: np.random.Generator) -> list[Run]:
    """Runs with the condition permuted. The cells are fitted once for all labellings."""
    study = stream.cohort.study
    labellings = relabelled_contrasts(rng, study, stratum, n)
    if not labellings:
        return []
    study = replace(study, contrasts=tuple(contrast for labelling in labellings for contrast in labelling))
    fit = fit_cohort(replace(stream, cohort=replace(stream.cohort, study=study)))
    outcomes = (_outcome(fit, test) for test in run_tests(fit, options, stream.resources.n_jobs)[1:])
    return [{number: next(outcomes) for number, _ in enumerate(labelling, 1)} for labelling in labellings]


def beside_null(
    fit: Fit, results: Results, runs: list[Run], arguments: Mapping[str, Any], n_jobs: int
) -> dict[str, Calibration]:
    """For each test that the runs cover."""
    observed, calibrations = run_tests(fit, results.options, n_jobs, known=results.pvalues), {}
    for name in fit.contrasts["test"].iloc[list(runs[0])].unique():
        triplets, tables = results.tables[name]["triplet"], []
        fdp = np.empty(len(triplets))
        for test in of_test(fit, observed, name):
            nulls = [outcomes[test.contrast] for outcomes in runs]
            own = (triplets["contrast"] == fit.contrast_names[test.contrast]).to_numpy()
            fdp[own] = _triplet_fdp(triplets[own], _mean_counts(fit, triplets[own]), nulls)
            tables.append(_null_table(fit, test, nulls))
        table = pd.concat(tables, ignore_index=True).assign(null=arguments["null"])
        labels = dict.fromkeys(["contrast", "by", "group", "null"], "category")
        calibrations[name] = Calibration(table.astype(labels), fdp, as_json(arguments))
    return calibrations


def _null_table(fit: Fit, test: ContrastTest, nulls: list[Outcome]) -> pd.DataFrame:
    """Observed and null λ, and the null's far tail, per index type and per expression band."""
    keys = ["by", "group", "sigma"]
    runs = pd.concat([null.groups for null in nulls]).groupby(keys)
    null = runs["lambda"].agg(null_lambda="mean", null_low="min", null_high="max")
    null["null_tail"] = runs["n_tail"].sum() / (TAIL_P * runs["n_tests"].sum())
    table = _outcome(fit, test).groups.query("n_tests > 0").drop(columns="n_tail").join(null, on=keys)
    table.insert(0, "contrast", fit.contrast_names[test.contrast])
    return table.assign(n_runs=len(nulls), runs_with_calls=sum(null.any_call for null in nulls))


def _mean_counts(fit: Fit, triplets: pd.DataFrame) -> Array:
    """Without the user's units."""
    gene = pd.Index(fit.gene_names).get_indexer(triplets["gene"])
    return triplets["mean_count"].to_numpy() / (1 if fit.units_of_genes is None else fit.units_of_genes[gene])


def _triplet_fdp(triplets: pd.DataFrame, mean_count: Array, nulls: list[Outcome]) -> Array:
    """The empirical false discovery proportion of one contrast's triplets, each within its expression band."""
    weighted, fdp = np.minimum(triplets["pvalue"] / triplets["weight"], 1).to_numpy(), np.empty(len(triplets))
    for band, rows in enumerate(members(np.digitize(mean_count, BAND_EDGES))):
        fdp[rows] = empirical_fdp(weighted[rows], np.concatenate([null.weighted_pvalues[band] for null in nulls]))
    return fdp


def _outcome(fit: Fit, test: ContrastTest) -> Outcome:
    band, rows = np.digitize(fit.genes.mean_count, BAND_EDGES), []
    for by, names, codes in (("index_type", fit.index_names, fit.genes.index), ("expression", BANDS, band)):
        for name, genes in zip(names, members(codes, len(names)), strict=True):
            for one in test.bandwidths:
                counts = np.isfinite(one.pvalue[genes]).sum(), (one.pvalue[genes] < TAIL_P).sum()
                rows.append((by, name, fit.sigmas[one.bandwidth], one.inflation(genes), *counts))
    weighted = np.minimum(test.triplets.pvalue / test.weight, 1)
    by_band = [weighted[np.isfinite(weighted) & (band == n)[:, None]].astype(np.float32) for n in range(len(BANDS))]
    groups = pd.DataFrame(rows, columns=["by", "group", "sigma", "lambda", "n_tests", "n_tail"])
    return Outcome(groups, by_band, bool((test.triplets.qvalue <= FDR).any()))
