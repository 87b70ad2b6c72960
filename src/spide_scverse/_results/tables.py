"""The tables that users read, from the record of a fit and its tests."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from spide_scverse._arrays import labelled
from spide_scverse._model import Fit
from spide_scverse._results.columns import ALPHA, by_pvalue, contrast_labels, inference_columns
from spide_scverse._results.leak_doubt import leak_columns, source_columns
from spide_scverse._results.one_bandwidth import BandwidthTest
from spide_scverse._results.testing import ContrastTest


def of_test(fit: Fit, tests: list[ContrastTest], name: str) -> list[ContrastTest]:
    return [test for test in tests if fit.contrasts["test"].iloc[test.contrast] == name]


def triplet_table(fit: Fit, tests: list[ContrastTest]) -> pd.DataFrame:
    """The tested triplets of some contrasts, by p-value."""
    return by_pvalue([_triplets(fit, test) for test in tests])


def tier_tables(fit: Fit, tests: list[ContrastTest]) -> dict[str, pd.DataFrame]:
    """The tables of some contrasts at each tier of the hierarchy."""
    triplets = [_triplets(fit, test) for test in tests]
    by_index, by_gene = zip(*(_rolled_up(fit, *pair) for pair in zip(tests, triplets, strict=True)), strict=True)
    return {"triplet": by_pvalue(triplets), "index": by_pvalue(by_index), "gene": by_pvalue(by_gene)}


def inflation_table(fit: Fit, tests: list[ContrastTest], min_samples: int) -> pd.DataFrame:
    """λ per contrast, bandwidth and index type."""
    table = pd.concat([_inflation(fit, test.contrast, one) for test in tests for one in test.bandwidths])
    return table[table["n_samples_min_cells"] >= min_samples].reset_index(drop=True)


def _triplets(fit: Fit, test: ContrastTest) -> pd.DataFrame:
    genes, contrast = fit.genes, test.contrast
    row, niche = test.by_pvalue
    pvalues, index = np.stack([one.pvalue[row, niche] for one in test.bandwidths], -1), genes.index[row]
    best = np.nan_to_num(pvalues, nan=2).argmin(-1)
    bandwidth = np.array([one.bandwidth for one in test.bandwidths])[best]
    most = np.where(fit.has_bandwidth, len(test.bandwidths), 1)[niche]
    n_tried = np.minimum(np.isfinite(pvalues).sum(-1), most)
    centred, error, half_width = np.empty((3, len(row)))
    for number, one in enumerate(test.bandwidths):
        chosen = best == number
        triplets = row[chosen], niche[chosen]
        centred[chosen] = one.estimate[triplets]
        error[chosen], half_width[chosen] = one.errors(*triplets, ALPHA / n_tried[chosen])
    agrees = np.stack([one.estimate[row, niche] * centred > 0 for one in test.bandwidths], -1)

    pair, found = (index, contrast, bandwidth, niche), genes.picked(row, contrast, bandwidth, niche)
    scale, sd = fit.contrasts["scale"].iloc[contrast], fit.index.niche_sd[index, bandwidth, niche]
    reference_arm, other_arm = fit.arms[contrast]
    compared = reference_arm | other_arm | ~other_arm.any()
    per_sd, pvalue = centred / scale, test.triplets.pvalue[row, niche]
    columns = {
        "gene": labelled(genes.gene[row], fit.gene_names),
        "index_type": labelled(index, fit.index_names),
        "niche_type": labelled(niche, fit.niche_names),
        "contrast": contrast_labels(fit, contrast, len(row)),
        "sigma": fit.shown_sigma(bandwidth, niche),
        **inference_columns(
            per_sd / sd,
            error / scale / sd,
            half_width / scale / sd,
            found.df,
            pvalue,
            test.triplets.qvalue[row, niche],
            estimate_per_sd=per_sd,
            log2fc=per_sd * fit.index.niche_range[index, bandwidth, niche] / np.log(2),
        ),
        "weight": test.weight[row, niche],
        "n_bandwidths": np.minimum((agrees & (pvalues < ALPHA)).sum(-1), most),
        "n_samples": np.minimum(fit.index.n_samples[pair], fit.measured_patients(compared)[row]),
        "detected": genes.detected[row],
        "mean_count": fit.shown_mean[row],
    }
    if fit.has_spots:
        columns["type_share"] = fit.type_share[row]
    if contrast:
        reference = genes.reference_slope[row, contrast - 1, bandwidth, niche] / sd
        columns |= {
            "slope_reference": reference,
            "slope_other": reference + per_sd / sd,
            "n_reference": np.minimum(fit.index.n_reference[pair], fit.measured_patients(reference_arm)[row]),
            "n_other": np.minimum(fit.index.n_other[pair], fit.measured_patients(other_arm)[row]),
            "niche_shift": fit.index.niche_shift[pair],
        }
    columns |= leak_columns(fit, found, genes.leaked_share[row], scale * sd)
    return pd.DataFrame(columns | source_columns(fit, row, niche), copy=False)


def _rolled_up(fit: Fit, test: ContrastTest, triplets: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Per (gene, index type), then per gene: the combined test, its direction, and its strongest triplet."""
    row, pvalue, up = test.by_pvalue[0], triplets["pvalue"].to_numpy(), triplets["estimate"].to_numpy() > 0
    for group, family in ((row, test.by_index), (fit.genes.gene[row], test.by_gene)):
        n_tests, first = np.bincount(group), np.full(len(family.pvalue), len(row))
        np.minimum.at(first, group, np.arange(len(row)))
        found = np.flatnonzero(n_tests)
        best, clear = first[found], pvalue * n_tests[group] < ALPHA
        both_ways = (np.bincount(group, clear & up) * np.bincount(group, clear & ~up))[found] > 0
        of_strongest = ["gene", "index_type", "niche_type", "contrast", "sigma", "estimate"]
        columns = {name: triplets[name].values[best] for name in of_strongest} | {
            "direction": labelled(np.where(both_ways, 2, up[best]), ["down", "up", "mixed"]),
            "pvalue": family.pvalue[found],
            "qvalue": family.qvalue[found],
            "n_tests": n_tests[found],
            "leak_suspect": triplets["leak_suspect"].values[best],
        }
        yield pd.DataFrame(columns, copy=False)


def _inflation(fit: Fit, contrast: int, test: BandwidthTest) -> pd.DataFrame:
    index, type_cells = np.arange(len(fit.index_names)), fit.type_cells[fit.index.cell_type]
    columns = {
        "index_type": labelled(index, fit.index_names),
        "contrast": contrast_labels(fit, contrast, len(index)),
        "sigma": fit.sigmas[test.bandwidth],
        "lambda": [test.inflation(fit.genes.index == number) for number in index],
        "n_tests": np.bincount(fit.genes.index, np.isfinite(test.pvalue).sum(1)).astype(int),
        "n_cells": type_cells.sum(1),
        "n_samples": fit.patients(type_cells > 0),
        "n_samples_min_cells": fit.n_contributing,
    }
    return pd.DataFrame(columns)[fit.index_reported]
