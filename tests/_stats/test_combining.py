import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from spide_scverse._stats.combining import brown, squared_correlations
from spide_scverse._stats.fdr import benjamini_hochberg, hierarchical


def covariance_of_logs(correlation):
    """Of -2 log p for two two-sided tests, by integration."""
    if abs(correlation) == 1:
        return 4.0
    z = np.linspace(-8, 8, 801)
    density = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]]).pdf(np.dstack(np.meshgrid(z, z)))
    logs = -2 * np.log(2 * stats.norm.sf(abs(z)))
    density /= density.sum()
    return logs @ density @ logs - (density.sum(0) @ logs) ** 2


def test_brown_matches_its_definition():
    rng = np.random.default_rng(0)
    correlation = np.corrcoef(rng.standard_normal((4, 6)))
    np.fill_diagonal(correlation, 1)
    covariance = np.vectorize(covariance_of_logs)(correlation)
    pvalues = rng.random((20, 4)) ** 3
    pvalues[::3, 1] = np.nan
    for row, found in zip(pvalues, brown(pvalues, correlation**2), strict=True):
        tested = np.flatnonzero(np.isfinite(row))
        mean, variance = 2 * len(tested), sum(covariance[i, j] for i in tested for j in tested)
        statistic = sum(-2 * np.log(row[i]) for i in tested)
        assert found == pytest.approx(stats.chi2.sf(statistic * 2 * mean / variance, 2 * mean**2 / variance), rel=0.03)


def test_brown_holds_its_level_with_correlations_from_few_genes():
    rng, rejected = np.random.default_rng(0), []
    for _ in range(100):
        z = (rng.standard_normal((60, 30)) + 0.7 * rng.standard_normal((60, 1))) / 1.49**0.5
        rejected.append(brown(2 * stats.norm.sf(abs(z)), squared_correlations(z)) < 0.05)
    assert 0.035 < np.mean(rejected) < 0.065


def selected(pvalues, rate):
    """Benjamini and Hochberg's rule, and the share of the tested that it selects."""
    ordered = sorted(p for p in pvalues if np.isfinite(p))
    count = max((rank for rank, p in enumerate(ordered, 1) if p <= rate * rank / len(ordered)), default=0)
    return [i for i, p in enumerate(pvalues) if count and p <= ordered[count - 1]], count / max(len(ordered), 1)


@given(seed=st.integers(0, 10**6), rate=st.floats(0.01, 0.6), shape=st.tuples(*[st.integers(1, 7)] * 3))
def test_hierarchical_matches_its_definition(seed, rate, shape):
    rng = np.random.default_rng(seed)
    gene, index, triplet = (rng.random(shape[:depth]) ** 5 for depth in (1, 2, 3))
    index[rng.random(index.shape) < 0.2] = np.nan
    triplet[(rng.random(shape) < 0.2) | np.isnan(index)[..., None]] = np.nan
    expected = [np.zeros(shape[:depth], bool) for depth in (1, 2, 3)]
    genes, gene_share = selected(gene, rate)
    for g in genes:
        expected[0][g] = True
        types, type_share = selected(index[g], rate * gene_share)
        for t in types:
            expected[1][g, t] = True
            expected[2][g, t, selected(triplet[g, t], rate * gene_share * type_share)[0]] = True
    for qvalues, pvalues, wanted in zip(
        hierarchical(gene, index, triplet), (gene, index, triplet), expected, strict=True
    ):
        np.testing.assert_array_equal(qvalues <= rate, wanted)
        np.testing.assert_array_equal(np.isnan(qvalues), np.isnan(pvalues))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_benjamini_hochberg_matches_scipy(pvalues):
    found = benjamini_hochberg(np.array([np.nan, *pvalues]))
    np.testing.assert_allclose(found, [np.nan, *stats.false_discovery_control(pvalues)], atol=1e-300)
