from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.discrete.discrete_model import NegativeBinomial

from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign, Coefficients
from spide_scverse._cells.dispersion import MIN_DISPERSION, Histogram, dispersion_step
from spide_scverse._cells.evidence import OwnShare, Tiles, unit_evidence
from spide_scverse._cells.solver import solve, solve_bandwidths
from spide_scverse._cells.sums import accumulate
from spide_scverse._model.settings import Settings

CPU = torch.device("cpu")


def problem(seed, means, dispersions, sizes=(300, 41, 500, 160)):
    rng = np.random.default_rng(seed)
    stratum = np.repeat(np.arange(len(sizes)), sizes)
    columns = rng.standard_normal((len(stratum), 4)) @ np.triu(np.full((4, 4), 0.5))
    slopes = np.vstack([np.ones(len(means)), rng.normal(0, 0.3, (3, len(means)))])
    mean = means * np.exp(rng.normal(0, 0.3, (len(sizes), len(means)))[stratum] + columns @ slopes)
    return rng.poisson(mean * rng.gamma(1 / np.array(dispersions), dispersions, mean.shape)), columns, stratum


def block_of(counts, columns, stratum, unit=None):
    design = CellDesign.of(columns, stratum, stratum if unit is None else unit, CPU)
    return Block.of(design, counts), Histogram.of(counts)


def solved(*arrays):
    return solve(*block_of(*arrays), max_iter=Settings.max_iter, tol=Settings.tol)


@pytest.mark.parametrize("seed", range(3))
def test_matches_statsmodels(seed):
    means, dispersions = np.array([(m, d) for m in (0.15, 1, 10, 2000) for d in (0.05, 0.5, 4)]).T
    counts, columns, stratum = problem(seed, means, dispersions)
    solution = solved(counts, columns, stratum)
    assert solution.converged.all()
    found = solution.coefficients
    design = np.hstack([columns, np.eye(4)[stratum]])
    interior = np.flatnonzero(found.dispersion > MIN_DISPERSION)
    assert len(interior) >= 10
    for gene in interior:
        model = NegativeBinomial(counts[:, gene], design)
        start = np.append(np.append(found.slopes[:, gene], found.intercepts[:, gene].clamp_min(-8)) + 0.02, 0.3)
        reference = model.fit(start, method="bfgs", gtol=1e-8, maxiter=2000, disp=False, warn_convergence=False)
        assert (abs(found.slopes[:, gene].numpy() - reference.params[:4]) < 0.01 * reference.bse[:4]).all()
        assert found.dispersion[gene] == pytest.approx(reference.params[-1], rel=0.01)


@given(seed=st.integers(0, 10**6), hold=st.booleans())
def test_bandwidths_together_equal_each_alone(seed, hold):
    counts, columns, stratum = problem(seed, [0.3, 5], [0.3, 0.3])
    other = np.column_stack([columns[:, :1], np.random.default_rng(seed).permutation(columns[:, 1:])])
    (first, histogram), (second, _) = block_of(counts, columns, stratum), block_of(counts, other, stratum)
    together = solve_bandwidths([first, second], histogram, 50, 0.01, 3, hold)
    for block, found in zip((first, second), together, strict=True):
        (alone,) = solve_bandwidths([block], histogram, 50, 0.01, 3, hold)
        torch.testing.assert_close(vars(found.coefficients), vars(alone.coefficients))


@given(seed=st.integers(0, 10**6), largest=st.sampled_from([0, 3, 255, 1022, 1023, 1024, 2**15 - 1, 2**24]))
def test_the_histogram_tallies_every_count(seed, largest):
    counts = np.random.default_rng(seed).choice([0, largest // 2, max(largest - 1, 0), largest], (40, 5))
    found = Histogram.of(counts.astype(np.uint8 if largest < 256 else np.min_scalar_type(-largest - 1)))
    expected = Counter((gene, count) for (_, gene), count in np.ndenumerate(counts) if count)
    tallied = zip(found.gene.tolist(), found.count.tolist(), found.frequency.tolist(), strict=True)
    assert {(gene, count): frequency for gene, count, frequency in tallied} == expected


@pytest.mark.parametrize("mean", [0.02, 3, 1e4])
@pytest.mark.parametrize("dispersion", [MIN_DISPERSION, 2])
def test_the_dispersions_score_survives_float32_in_many_cells(mean, dispersion):
    rng, stratum, size = np.random.default_rng(0), np.repeat([0, 1], [50_000, 777]), 1 / dispersion
    log_depth = rng.normal(0, 0.3, len(stratum))
    means = mean * np.exp(log_depth)
    counts = rng.negative_binomial(size, size / (size + means))
    block, histogram = block_of(counts[:, None], log_depth[:, None], stratum)
    at = Coefficients(*(torch.tensor(v, dtype=torch.float64) for v in ([[np.log(mean)]] * 2, [[1]], [dispersion])))
    found, _ = dispersion_step(histogram, at.dispersion.numpy(), accumulate([block], at)[0].for_dispersion.numpy())
    up, down = (stats.nbinom.logpmf(counts, n, n / (n + means)) for n in size / np.array([1.001, 0.999]))
    by_cell = (up - down) / (0.002 * dispersion)
    assert found.item() == pytest.approx(by_cell.sum(), abs=0.1 * np.linalg.norm(by_cell))


def test_underdispersed_counts_reach_the_lower_bound():
    _, columns, stratum = problem(0, [1], [1])
    counts = np.random.default_rng(0).binomial(4, 0.5, (len(stratum), 1))
    solution = solved(counts, columns, stratum)
    assert solution.converged.all()
    assert solution.coefficients.dispersion.item() == pytest.approx(MIN_DISPERSION)


@given(seed=st.integers(0, 10**6), count=st.sampled_from([0, 1, 300, 10**6]), separated=st.booleans())
def test_a_hard_gene_leaves_the_others_alone(seed, count, separated):
    counts, columns, stratum = problem(seed, [1.0, 5, 0.5], [0.3, 0.3, 0.3])
    alone = solved(counts[:, :2], columns, stratum).coefficients.slopes
    counts[:, 2] *= columns[:, 1] > 1 if separated else stratum > 0
    counts[seed % len(counts), 2] = count
    solution = solved(counts, columns, stratum)
    assert solution.converged[:2].all() and solution.coefficients.slopes.isfinite().all()
    np.testing.assert_allclose(solution.coefficients.slopes[:, :2], alone, atol=1e-4)


def test_evidence_matches_dense_generalised_least_squares():
    counts, columns, stratum = problem(0, [2.0, 20], [0.2, 0.2], sizes=(90, 41, 120, 60))
    rng = np.random.default_rng(1)
    unit, tile = (
        np.array([0, 0, 1, 2])[stratum],
        np.unique(stratum * 20 + rng.integers(20, size=311), return_inverse=True)[1],
    )
    counts = rng.poisson(counts * rng.lognormal(0, 0.6, (tile.max() + 1, 2))[tile])
    columns[unit == 2, 3] = 0
    block, histogram = block_of(counts, columns, stratum, unit)
    fit = solve(block, histogram, 50, 1e-3).coefficients
    leaked = rng.binomial(counts, 0.2).astype(np.float32)
    own = OwnShare(torch.tensor([0.8, 0.7]).double(), torch.tensor([[0.9, 0.8, 0.6], [0.5, 1, 0.7]]).double())
    block = Block.of(block.design, counts, leaked)
    evidence = unit_evidence(block, Tiles.of(tile, stratum, block.design), fit, 3, own)
    assert (evidence.tile_variance > 0.05).all()

    for gene, patient in np.ndindex(2, 3):
        rows, slopes = unit == patient, fit.slopes[:, gene].numpy()
        mean = np.exp(fit.intercepts[stratum[rows], gene].numpy() + columns[rows] @ slopes)
        same_tile = tile[rows, None] == tile[rows]
        covariance = np.diag(1 / mean + fit.dispersion[gene].item()) + evidence.tile_variance[gene].item() * same_tile
        nuisance = np.column_stack([stratum[rows, None] == np.unique(stratum[rows]), columns[rows, 0]])
        precision = np.linalg.inv(covariance)
        ridge = np.diag([0] * (nuisance.shape[1] - 1) + [1])
        precision -= (
            precision @ nuisance @ np.linalg.solve(nuisance.T @ precision @ nuisance + ridge, nuisance.T @ precision)
        )
        z = columns[rows, 1:]
        share = own.by_unit[gene, patient].item()
        precision *= share**2
        outcome = (counts[rows, gene] - leaked[rows, gene]) / (share * mean) - 1 + z @ slopes[1:]
        ignoring = (counts[rows, gene] / mean - 1 + z @ slopes[1:]) / own.overall[gene].item()
        np.testing.assert_allclose(evidence.information[gene, patient], z.T @ precision @ z, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(evidence.weighted_slopes[gene, patient], z.T @ precision @ outcome, atol=1e-2)
        np.testing.assert_allclose(
            evidence.correction[gene, patient], z.T @ precision @ (ignoring - outcome), atol=1e-2
        )
