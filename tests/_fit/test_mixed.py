"""The mixed model against glmmTMB and lmerTest; tests/oracles/mixed.R made the numbers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ORACLES

from spide_scverse._cells import units
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign
from spide_scverse._cells.dispersion import Histogram
from spide_scverse._cells.evidence import OwnShare
from spide_scverse._cells.index_cells import IndexCells
from spide_scverse._cells.niche_columns import NicheColumns
from spide_scverse._cells.solver import solve
from spide_scverse._fit.context import Context, Shared
from spide_scverse._fit.methods.mixed import Mixed
from spide_scverse._model.cohort import Contrast, Study
from spide_scverse._model.settings import Settings
from spide_scverse._stats.components import scoring_step

CPU = torch.device("cpu")
CELLS = pd.read_csv(ORACLES / "mixed_cells.csv")
EXPECTED = pd.read_csv(ORACLES / "mixed.csv").groupby(["gene", "random"])
VARIANCES = {"none": [0, 0, 0], "intercept": [0.4**2, 0, 0], "slope": [0.4**2, 0.25**2, 0.25**2]}


@pytest.fixture(autouse=True)
def no_working_dispersion(monkeypatch):
    monkeypatch.setattr(units, "working_dispersion", lambda block, _: torch.ones(block.n_genes, dtype=torch.float64))


def fitted(gene, random, **settings):
    unit, by_patient = CELLS["patient"].to_numpy() - 1, CELLS.groupby("patient").mean()
    level, treated = by_patient[["depth"]].to_numpy(), by_patient["treated"].to_numpy() > 0
    niches = NicheColumns(30, CELLS[["x1", "x2"]].to_numpy(), np.ones(2), np.zeros((10, 2)), np.empty((len(CELLS), 0)))
    depth = CELLS[["depth"]].to_numpy() - level[unit]
    cells = IndexCells(0, CELLS.index, unit, unit, np.arange(10), None, None, depth, level, [niches])
    contrast = Contrast("treated", 1.0 * treated[:, None], ~treated, treated, False)
    study = Study(by_patient, np.arange(10), np.empty((10, 0)), (contrast,))
    settings = Settings("patient", [30], method="mixed", random=random, tol=1e-6, **settings)
    context, design = (
        Context(cells, study, settings, CPU, 8, False, None, [], 1, 0),
        CellDesign.of(cells.columns(0), unit, unit, CPU),
    )
    counts = CELLS[[gene]].to_numpy()
    block = Block.of(design, counts)
    start = solve(block, Histogram.of(counts), 50, 1e-3)
    start.coefficients.dispersion[:] = 0.3
    estimator = Mixed(context, Shared(np.array([VARIANCES[random]], float)))
    return estimator, estimator.evidence(0, [block], [start], OwnShare(torch.ones(1), torch.ones(1, 10)))


def terms(estimator, fit, name):
    """Of x1, x2, the arm, and the arm's products with x1 and x2."""
    return torch.cat([getattr(found, name)[0] for found in (estimator.test(fit, design) for design in fit.designs)])[
        1:
    ].numpy()


@pytest.mark.parametrize("random", VARIANCES)
@pytest.mark.parametrize("gene", ["dim", "bright"])
def test_matches_glmmtmb(gene, random):
    expected, (estimator, fit) = EXPECTED.get_group((gene, random)), fitted(gene, random)
    assert fit.fit.converged.all()
    assert (abs(terms(estimator, fit, "estimate") - expected["estimate"]) < 0.1 * expected["se"]).all()
    np.testing.assert_allclose(terms(estimator, fit, "model_variance") ** 0.5, expected["se"], rtol=0.05)


@pytest.mark.parametrize("random", ["intercept", "slope"])
@pytest.mark.parametrize("gene", ["dim", "bright"])
def test_components_and_df_match_lmertest(gene, random):
    expected, (estimator, fit) = EXPECTED.get_group((gene, random)), fitted(gene, random)
    information, slopes = (values / expected["scale"].iloc[0] for values in (fit.information, fit.weighted_slopes))
    variance = fit.variance
    for _ in range(30):
        variance = scoring_step(information, slopes, fit.designs[0], torch.arange(1), variance, fit.variance > 0)
    np.testing.assert_allclose(variance[[0, 2, 3]], expected.filter(like="_variance").iloc[0], rtol=0.03, atol=1e-4)
    fit = replace(fit, information=information, weighted_slopes=slopes, variance=variance)
    slopes = (expected["term"] != "arm").to_numpy()
    np.testing.assert_allclose(terms(estimator, fit, "df")[slopes], expected["df"][slopes], rtol=0.15)


def test_between_df_and_ridge():
    assert set(terms(*fitted("dim", "intercept", df_method="between"), "df")) == {10 - 2}
    free, held = (terms(*fitted("bright", "intercept", ridge=ridge), "estimate") for ridge in (0, 1e7))
    assert abs(free[3]) > 0.3 and abs(held[[0, 1, 3, 4]]).max() < 1e-3 and abs(held[2]) > 50 * abs(held[3])
