from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spide_scverse._cells.transfer import FAR_UM, Transfer


def tissue(seed, n=1500, n_sections=2):
    rng = np.random.default_rng(seed)
    cohort = SimpleNamespace(
        xy=rng.uniform(0, 400, (n, 2)), section=rng.integers(n_sections, size=n), cell_type=rng.integers(3, size=n)
    )
    cohort.unit = cohort.section
    return cohort, Transfer.of(cohort, np.ones(n, bool), 1)


def matrix(transfer, rates):
    """(receivers, givers), in the cohort's order."""
    return transfer.received(np.eye(len(transfer.rows)), np.array(rates, float), 1)


@given(seed=st.integers(0, 1000), n=st.integers(1, 200), n_sections=st.integers(1, 30))
def test_nothing_moves_between_sections_or_within_a_type(seed, n, n_sections):
    cohort, transfer = tissue(seed, n, n_sections)
    moves = matrix(transfer, np.ones((2, 3)))
    apart = (cohort.section[:, None] != cohort.section) | (cohort.cell_type[:, None] == cohort.cell_type)
    assert abs(moves[apart]).max() < 1e-6 and moves.min() > -1e-6


def test_the_far_range_is_a_gaussian_that_each_giver_shares_out():
    cohort, transfer = tissue(0)
    moves, offset = matrix(transfer, [[0, 0, 0], [0.3, 0, 0]]), cohort.xy[:, None] - cohort.xy
    kernel = np.exp(-(offset**2).sum(-1) / (2 * FAR_UM**2)) * (cohort.section[:, None] == cohort.section)
    expected = 0.3 * kernel / kernel.sum(0) * np.outer(cohort.cell_type != 0, cohort.cell_type == 0)
    assert moves.sum() == pytest.approx(expected.sum(), rel=0.02)
    assert np.linalg.norm(moves - expected) < 0.15 * np.linalg.norm(expected)


def test_the_near_range_matches_a_loop():
    cohort, transfer = tissue(1, 300)
    moves, rates = matrix(transfer, [[0.1, 0.2, 0.3], [0, 0, 0]]), np.array([0.1, 0.2, 0.3])
    for cell, (xy, section, kind) in enumerate(zip(cohort.xy, cohort.section, cohort.cell_type, strict=True)):
        distance = np.where(cohort.section == section, np.hypot(*(cohort.xy - xy).T), np.inf)
        ordered = np.sort(distance)
        weight = np.exp(-0.5 * (np.append(distance, ordered[9]) / min(ordered[3], FAR_UM)) ** 2)
        weight = (weight[:-1] - weight[-1]).clip(0) * (distance > 0)
        expected = weight / (weight.sum() + 0.1) * rates[cohort.cell_type] * (cohort.cell_type != kind)
        np.testing.assert_allclose(moves[cell], expected, atol=1e-6)


def test_half_precision_is_close_and_never_overflows():
    transfer, counts = tissue(2, 300)[1], np.tile(np.array([1, 300, 32767], np.int16), (300, 1))
    half, full = (
        transfer.received(counts, np.ones((2, 3)), 1, np.full(300, 5), kind) for kind in (np.float16, np.float32)
    )
    assert full.max() > np.finfo(np.float16).max == half.max()
    np.testing.assert_allclose(half[:, :2], full[:, :2], rtol=1e-3)
