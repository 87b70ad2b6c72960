import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from spide_scverse._stats.centring import typical
from spide_scverse._stats.combining import cauchy, inflation
from spide_scverse._stats.fdr_weights import fdr_weights
from spide_scverse._stats.moderation import Triplets, VariancePosterior


def null_triplets(n, df=6.0, spread=0.5, seed=0, tail_df=1e12):
    rng = np.random.default_rng(seed)
    model = rng.lognormal(-4, 1, n)
    true, number = model * rng.lognormal(0, spread, n), np.arange(n)
    triplets = Triplets(
        model_variance=model,
        sandwich_variance=true * rng.chisquare(df, n) / df,
        df=np.full(n, df),
        gene=number // 12,
        index_type=number // 4 % 3,
        niche_type=number % 4,
        mean_count=rng.lognormal(0, 1, n),
        tile_variance=rng.random(n),
        tail_df=np.full(n, tail_df),
        background=np.ones(n, bool),
    )
    return rng.normal(0, np.sqrt(true)), triplets


def t_test(estimate, triplets):
    return 2 * stats.t.sf(abs(estimate) / np.sqrt(triplets.sandwich_variance), triplets.df)


def test_null_pvalues_are_uniform_into_the_tail():
    estimate, triplets = null_triplets(200_000)
    pvalues = VariancePosterior.learn(triplets).pvalue(estimate)
    assert (pvalues < 0.05).mean() == pytest.approx(0.05, rel=0.05)
    assert (pvalues < 0.001).mean() == pytest.approx(0.001, rel=0.25)
    assert inflation(pvalues) == pytest.approx(1, abs=0.02)


def test_moderation_has_more_power_than_the_t_test():
    estimate, triplets = null_triplets(5000, df=4.0)
    estimate += 6 * np.sqrt(triplets.model_variance)
    moderated = VariancePosterior.learn(triplets).pvalue(estimate)
    assert (moderated < 1e-4).mean() > 3 * (t_test(estimate, triplets) < 1e-4).mean()


def test_few_triplets_get_the_t_test():
    estimate, triplets = null_triplets(24)
    posterior = VariancePosterior.learn(triplets)
    np.testing.assert_allclose(posterior.pvalue(estimate), t_test(estimate, triplets))
    error, half_width = posterior.errors(np.full(24, 0.05))
    np.testing.assert_allclose(error**2, triplets.sandwich_variance)
    np.testing.assert_allclose(half_width, stats.t.ppf(0.975, 6) * error, rtol=1e-4)


@given(n=st.integers(1, 3000), df=st.floats(2, 80), alpha=st.floats(0.002, 0.2), tail_df=st.floats(10, 1e4))
def test_intervals_invert_the_pvalues(n, df, alpha, tail_df):
    posterior = VariancePosterior.learn(null_triplets(n, df, tail_df=tail_df)[1])
    np.testing.assert_allclose(posterior.pvalue(posterior.errors(np.full(n, alpha))[1]), alpha, rtol=1e-3)


@given(st.lists(st.floats(1e-6, 0.99), min_size=2, max_size=5))
def test_cauchy_matches_its_definition(pvalues):
    expected = stats.cauchy.sf(stats.cauchy.isf(pvalues).mean())
    assert cauchy(np.array([[*pvalues, np.nan]]))[0] == pytest.approx(expected, rel=1e-6)


def test_weights_do_not_reward_what_a_noisier_arm_puts_in_both_tests():
    own, noise = np.random.default_rng(0).standard_normal((2, 200_000))
    for correlation in (0, 0.3):
        weights = fdr_weights(own, correlation * own + np.sqrt(1 - correlation**2) * noise)
        assert weights.mean() == pytest.approx(1) and weights[abs(own) > 2.5].mean() < 1.1


def test_cauchy_in_the_corners():
    pvalues = np.array([[1e-200, 0.5], [1e-8, 1], [0.999, np.nan]])
    np.testing.assert_allclose(cauchy(pvalues), [2e-200, 2e-8, 0.999], rtol=1e-4)


def test_the_typical_gene_ignores_a_third_that_respond():
    estimate = np.random.default_rng(0).normal(0.05, 0.05, (300, 1)) + 0.4 * (np.arange(300) < 100)[:, None]
    assert typical(estimate, np.full((300, 1), 0.05**2))[0] == pytest.approx(0.05, abs=0.012)
    assert np.median(estimate) > 0.075


def test_a_tiny_panel_is_not_centred():
    assert typical(np.ones((5, 1)), np.ones((5, 1)))[0] == 0
