"""From the record of a fit to tables of triplets. No counts are read."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from spide_scverse._arrays import Array
from spide_scverse._fit.leak_flags import leak_columns
from spide_scverse._fit.record import Fit, Status
from spide_scverse._stats.centring import centre_variance
from spide_scverse._stats.combining import cauchy, inflation, signed_statistic
from spide_scverse._stats.moderation import Triplets, VariancePosterior

ALPHA = 0.05


@dataclass(frozen=True)
class BandwidthTest:
    """One contrast at one bandwidth."""

    bandwidth: int
    position: Array  # (rows, niches): where each tested triplet lies in `posterior`
    posterior: VariancePosterior
    pvalue: Array  # (rows, niches): NaN for triplets that are not tested or not reported


def tables_of_test(fit: Fit, test: str, bandwidths: list[int], min_samples: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The triplets of one test, combined over the bandwidths and by p-value, and λ per index type and bandwidth."""
    triplets, inflations = [], []
    enough_patients = fit.patients(fit.index.n_cells > 0) >= min_samples
    for contrast in np.flatnonzero(fit.contrasts["test"] == test):
        tests = [_test_bandwidth(fit, contrast, bandwidth, enough_patients) for bandwidth in bandwidths]
        triplets.append(_triplet_table(fit, contrast, tests))
        inflations += [_inflation_table(fit, contrast, one)[enough_patients] for one in tests]
    by_pvalue = pd.concat(triplets).sort_values("pvalue", kind="stable", ignore_index=True)
    return by_pvalue, pd.concat(inflations, ignore_index=True)


def _test_bandwidth(fit: Fit, contrast: int, bandwidth: int, index_tested: Array) -> BandwidthTest:
    genes = fit.genes
    tested = (fit.status(contrast, bandwidth) == Status.TESTED) & index_tested[genes.index, None]
    row, niche = np.nonzero(tested)
    at = row, contrast, bandwidth, niche
    model_variance = genes.model_variance[at].astype(float)
    sandwich_variance = np.maximum(genes.sandwich_variance[at], 1e-6 * model_variance)
    pair = genes.index[row].astype(int) * tested.shape[1] + niche
    unseen = centre_variance(np.maximum(model_variance, sandwich_variance), pair, genes.background[row])
    triplets = Triplets(
        model_variance=model_variance + unseen,
        sandwich_variance=sandwich_variance + unseen,
        df=genes.df[at].astype(float),
        gene=genes.gene[row].astype(int),
        index_type=genes.index[row].astype(int),
        niche_type=niche,
        mean_count=genes.mean_count[row],
        tile_variance=genes.tile_variance[row, bandwidth],
        background=genes.background[row],
    )
    posterior = VariancePosterior.learn(triplets)
    pvalue = np.full(tested.shape, np.nan)
    pvalue[tested] = posterior.pvalue(genes.estimate[at] - fit.centre[genes.index[row], contrast, bandwidth, niche])
    pvalue[~(genes.reported[:, None] & fit.niche_reported)] = np.nan
    return BandwidthTest(bandwidth, np.cumsum(tested).reshape(tested.shape) - 1, posterior, pvalue)


def _triplet_table(fit: Fit, contrast: int, tests: list[BandwidthTest]) -> pd.DataFrame:
    genes, pvalues = fit.genes, np.stack([test.pvalue for test in tests], -1)
    row, niche = np.nonzero(np.isfinite(pvalues).any(-1))
    pvalues, index = pvalues[row, niche], genes.index[row]
    best = np.nan_to_num(pvalues, nan=2).argmin(-1)
    bandwidth = np.array([test.bandwidth for test in tests])[best]
    error, half_width = np.empty(len(row)), np.empty(len(row))
    for number, test in enumerate(tests):
        chosen = best == number
        posterior = test.posterior[test.position[row[chosen], niche[chosen]]]
        error[chosen], half_width[chosen] = posterior.errors(ALPHA / np.isfinite(pvalues[chosen]).sum(-1))

    triplet, pair = (row, contrast, bandwidth, niche), (index, contrast, bandwidth, niche)
    scale, sd = fit.contrasts["scale"].iloc[contrast], fit.index.niche_sd[index, bandwidth, niche]
    centred = genes.estimate[triplet] - fit.centre[pair]
    per_sd, pvalue = centred / scale, cauchy(pvalues)
    columns = {
        "gene": _labels(genes.gene[row], fit.gene_names),
        "index_type": _labels(index, fit.index_names),
        "niche_type": _labels(niche, fit.niche_names),
        "contrast": _contrast_labels(fit, contrast, len(row)),
        "sigma": fit.sigmas[bandwidth],
        "estimate": per_sd / sd,
        "se": error / scale / sd,
        "ci_low": (centred - half_width) / scale / sd,
        "ci_high": (centred + half_width) / scale / sd,
        "estimate_per_sd": per_sd,
        "log2fc": per_sd * fit.index.niche_range[index, bandwidth, niche] / np.log(2),
        "stat": signed_statistic(pvalue, per_sd),
        "df": genes.df[triplet],
        "pvalue": pvalue,
        "qvalue": false_discovery_control(pvalue),
        "n_samples": fit.index.n_samples[pair],
        "detected": genes.detected[row],
    }
    if contrast:
        arm = contrast - 1, bandwidth, niche
        reference = (genes.reference_slope[row, *arm] - fit.reference_centre[index, *arm]) / sd
        columns |= {
            "slope_reference": reference,
            "slope_other": reference + per_sd / sd,
            "n_reference": fit.index.n_reference[pair],
            "n_other": fit.index.n_other[pair],
            "niche_shift": fit.index.niche_shift[pair],
        }
    return pd.DataFrame(columns | leak_columns(fit, row, bandwidth, niche, centred, signed=not contrast))


def _inflation_table(fit: Fit, contrast: int, test: BandwidthTest) -> pd.DataFrame:
    n_index = len(fit.index_names)
    pvalues = [test.pvalue[fit.genes.index == index] for index in range(n_index)]
    pvalues = [values[np.isfinite(values)] for values in pvalues]
    type_cells = fit.type_cells[fit.index.cell_type]
    return pd.DataFrame(
        {
            "index_type": _labels(np.arange(n_index), fit.index_names),
            "contrast": _contrast_labels(fit, contrast, n_index),
            "sigma": fit.sigmas[test.bandwidth],
            "lambda": [inflation(values) for values in pvalues],
            "n_tests": [len(values) for values in pvalues],
            "n_cells": type_cells.sum(1),
            "n_samples": fit.patients(type_cells > 0),
            "n_samples_min_cells": fit.patients(fit.index.n_cells > 0),
        }
    )


def _labels(codes: Array, names: list[str]) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, pd.Index(names))


def _contrast_labels(fit: Fit, contrast: int, n: int) -> pd.Categorical:
    name, test = fit.contrasts[["contrast", "test"]].iloc[contrast]
    names = fit.contrasts["contrast"][fit.contrasts["test"] == test].tolist()
    return _labels(np.full(n, names.index(name)), names)
