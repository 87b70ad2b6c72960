import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import direct_niches, simulate
from scipy.optimize import curve_fit
from scipy.spatial.distance import cdist

import spide_scverse as spide


def log_means(adata, by):
    own = adata[adata.obs["cell_type"] == "type_0"]
    return np.log(own.to_df().groupby(own.obs[by], observed=True).mean() + 0.01)


def section_slopes(adata, index="type_0", niche=1):
    """Least squares of each gene's relative counts on the niches in each section: (sections, genes)."""
    slopes = []
    for rows in adata.obs.groupby("section", observed=True).indices.values():
        types = adata.obs["cell_type"].iloc[rows]
        columns = np.log1p(direct_niches(adata.obsm["spatial"][rows], types.cat.codes, 3, 30))[types == index]
        counts = adata.X[rows[types == index]].toarray()
        slopes.append(np.linalg.lstsq(sm.add_constant(columns), counts / counts.mean(0).clip(0.01))[0][1 + niche])
    return np.array(slopes)


def neighbour_correlation(adata):
    from scipy.spatial import KDTree

    own = adata[(adata.obs["cell_type"] == "type_0") & (adata.obs["patient"] == "P00")]
    logs = np.log1p(own.to_df())
    logs = logs.sub(logs.mean(axis=1), axis=0)
    nearest = KDTree(own.obsm["spatial"]).query(own.obsm["spatial"], 2)[1][:, 1]
    return logs.corrwith(logs.iloc[nearest].set_axis(logs.index)).mean()


NUISANCES = {
    "patient_shift": (0.5, lambda adata: log_means(adata, "patient").std().mean()),
    "flat_response": (1, lambda adata: log_means(adata, "condition").diff().iloc[1].abs().max()),
    "composition": (2, lambda adata: log_means(adata, "patient").std().max()),
    "spatial_field": (0.6, lambda adata: abs(neighbour_correlation(adata))),
    "slope_variation": (0.4, lambda adata: np.median(section_slopes(adata).std(0))),
    "leakage": (0.4, lambda adata: abs(section_slopes(adata).mean(0)).max()),
    "subtype_effect": (1, lambda adata: log_means(adata, "subtype").diff().iloc[1].abs().max()),
}


@pytest.mark.parametrize("name", NUISANCES)
def test_each_nuisance_shows_when_switched_on(name):
    size, measure = NUISANCES[name]
    quiet = {"n_pooled": 0, "n_condition": 0, "patient_shift": 0, "n_genes": 100, "n_cells": 800, "mean_count": 5}
    assert measure(simulate(**quiet | {name: size})) > 2 * measure(simulate(**quiet))


def test_the_truth_is_what_a_poisson_regression_finds():
    adata = simulate(n_cells=1000, n_condition=0, mean_count=10)
    sections = adata.obs.groupby("section", observed=True).indices.values()
    codes = adata.obs["cell_type"].cat.codes.to_numpy()
    niches = np.log1p(np.vstack([direct_niches(adata.obsm["spatial"][rows], codes[rows], 3, 30) for rows in sections]))
    design = np.hstack([niches, pd.get_dummies(adata.obs["section"], dtype=float)])
    assert len(adata.uns["truth"]) == 4
    for row in adata.uns["truth"].itertuples():
        own = (adata.obs["cell_type"] == row.index_type).to_numpy()
        fit = sm.GLM(adata.to_df()[row.gene].to_numpy()[own], design[own], sm.families.Poisson()).fit(cov_type="HC0")
        niche = int(row.niche_type[-1])
        assert fit.params[niche] == pytest.approx(row.estimate, abs=3.5 * fit.bse[niche])


def test_a_seed_fixes_the_cohort():
    assert (spide.datasets.toy().X != spide.datasets.toy().X).nnz == 0
    assert simulate(rng=1).X.sum() != simulate(rng=2).X.sum()


@pytest.mark.parametrize("design", ["two_groups", "three_groups", "continuous", "paired", "paired_groups"])
def test_spots_have_weights_that_are_near_their_cells_shares(design):
    adata = simulate(spots=True, design=design, n_cells=100, n_genes=100, unseen=0.1)
    weights, true = adata.obsm["proportions"], adata.obsm["true_proportions"]
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert weights.corrwith(true).between(0.7, 0.995).all() and "cell_type" not in adata.obs


def test_the_truth_of_spots_is_what_a_regression_on_their_parts_finds():
    adata = simulate(spots=True, n_samples=4, n_cells=900, n_pooled=2, n_condition=0, effect=0.3, patient_shift=0)
    shares, xy, niches = adata.obsm["true_proportions"].to_numpy(), adata.obsm["spatial"], []
    for rows in adata.obs.groupby("section", observed=True).indices.values():
        kernel = np.exp(-0.5 * (cdist(xy[rows], xy[rows]) / 150) ** 2)
        niche = np.log1p(100 * kernel @ shares[rows] / kernel.sum(1, keepdims=True))
        niches.append(niche - np.stack([np.average(niche, 0, present) for present in (shares[rows] > 0).T])[:, None])
    for row in adata.uns["truth"].itertuples():
        index, counts = int(row.index_type[-1]), adata.to_df()[row.gene].to_numpy()
        niche = np.hstack(niches)[index, :, int(row.niche_type[-1])]

        def mean(_, slope, *levels, index=index, niche=niche):
            return (shares * np.exp(levels + np.outer(slope * niche, np.arange(3) == index))).sum(1)

        slope = curve_fit(mean, None, counts, [0, 3, 3, 3])[0][0]
        assert slope == pytest.approx(row.estimate, rel=0.35)


def test_intensities_are_fractions_in_each_channels_unit():
    adata = simulate(measure="intensity", mean_count=10)
    assert (adata.X.data % 1 > 0).mean() > 0.99
    assert np.corrcoef(np.log(adata.X.toarray().mean(0)), np.log(adata.var["gain"]))[0, 1] > 0.7
    with pytest.raises(ValueError, match="Choose one of"):
        simulate(measure="intensity", spots=True)
