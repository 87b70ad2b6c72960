from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ORACLES
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag
from scipy.optimize import minimize

from spide_scverse._stats.across import MIN_NICHES_FOR_ARMS_APART, across_patients
from spide_scverse._stats.components import scoring_step, slope_variance
from spide_scverse._stats.least_squares import Weighted, weigh
from spide_scverse._stats.regressions import Regression, unit_design


def contrasts(precision, slopes, rows, patient=None, paired=False, levels=None):
    """Test the last column of `rows` for one gene, given precisions (units, niches, niches) and each unit's slopes."""
    n_niches = slopes.shape[1]
    patient = np.arange(len(rows)) if patient is None else patient
    design = unit_design(Regression(rows.astype(float), patient, paired, levels or {}), n_niches)
    weighted = Weighted(torch.tensor(precision)[None], torch.tensor(np.einsum("sij,sj->si", precision, slopes))[None])
    return np.array([values[0].numpy() for values in list(vars(across_patients(weighted, design)).values())[:4]])


def random_units(rng, n_units, n_niches):
    root = rng.standard_normal((n_units, n_niches, n_niches + 2))
    return root @ root.swapaxes(1, 2), rng.standard_normal((n_units, n_niches))


def by_definition(precision, slopes, rows, patient, levels=None):
    """The same from whole matrices: each patient's error is a linear function of all the slopes."""
    n_niches, weight = slopes.shape[1], block_diag(*precision)
    design, cluster = np.kron(rows, np.eye(n_niches)), np.eye(patient.max() + 1)[patient.repeat(n_niches)].T
    for niche, values in (levels or {}).items():
        design = np.column_stack([np.kron(values, np.eye(n_niches)[niche]), design])
    solution = np.linalg.pinv(design.T @ weight @ design) @ design.T @ weight
    residual, covariance, out = np.eye(len(design)) - design @ solution, np.linalg.inv(weight), []
    for influence in solution[-n_niches:]:
        own = cluster * influence
        errors = own @ residual
        variance, expected = np.diag(own @ covariance @ own.T), errors @ covariance @ errors.T
        k = variance / np.diag(expected)
        df = variance.sum() ** 2 / (k @ expected**2 @ k)
        out.append([influence @ slopes.ravel(), variance.sum(), k @ (errors @ slopes.ravel()) ** 2, df])
    return np.transpose(out)


def test_one_niche_matches_clubsandwich():
    patients = pd.read_csv(ORACLES / "cr2_patients.csv").assign(**{"1": 1.0})
    for (cohort, terms), expected in pd.read_csv(ORACLES / "cr2.csv").groupby(["cohort", "terms"]):
        d = patients[patients["cohort"] == cohort]
        columns = list(dict.fromkeys(["1", *terms.split(" + ")]))
        for name, row in zip(columns, expected.itertuples(), strict=True):
            rows = d[[*(other for other in columns if other != name), name]].to_numpy()
            found = contrasts(d["precision"].to_numpy()[:, None, None], d[["slope"]].to_numpy(), rows)[:, 0]
            np.testing.assert_allclose([found[0], found[2] ** 0.5, found[3]], [row.estimate, row.se, row.df], rtol=1e-6)


@given(
    seed=st.integers(0, 10**6), n_patients=st.integers(6, 14), n_niches=st.integers(1, 5), units_each=st.integers(1, 2)
)
def test_matches_the_definition(seed, n_patients, n_niches, units_each):
    rng, patient = np.random.default_rng(seed), np.arange(n_patients).repeat(units_each)
    units = random_units(rng, len(patient), n_niches)
    rows = np.column_stack([np.ones(len(patient)), rng.standard_normal(len(patient)), patient % 2])
    levels = {niche: rng.standard_normal(len(patient)) for niche in range(n_niches) if rng.random() < 0.3}
    found, expected = contrasts(*units, rows, patient, levels=levels), by_definition(*units, rows, patient, levels)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@given(seed=st.integers(0, 10**6), n_patients=st.integers(3, 8), n_niches=st.integers(1, 4))
def test_pairing_equals_a_column_per_patient(seed, n_patients, n_niches):
    patient = np.arange(n_patients).repeat(2)
    units, after = (
        random_units(np.random.default_rng(seed), len(patient), n_niches),
        np.tile([[0.0], [1]], (n_patients, 1)),
    )
    expected = by_definition(*units, np.hstack([np.eye(n_patients)[patient], after]), patient)
    np.testing.assert_allclose(contrasts(*units, after, patient, paired=True), expected, rtol=1e-5, atol=1e-7)


def test_a_niche_absent_from_an_arm_is_not_estimable():
    precision, slopes = random_units(np.random.default_rng(0), 8, 3)
    precision[4:, 0] = precision[4:, :, 0] = 0
    found = contrasts(precision, slopes, np.column_stack([np.ones(8), np.arange(8) >= 4]))
    assert np.isnan(found[:, 0]).all() and np.isfinite(found[:, 1:]).all()


def test_twin_niches_that_rounding_left_indefinite_spare_the_others():
    precision, slopes = random_units(np.random.default_rng(0), 8, 2)
    rows, twice = np.column_stack([np.ones(8), np.arange(8) >= 4]), [0, 1, 1]
    with_twin = precision[:, twice][:, :, twice] - np.diag([0, 0, 1e-8])
    found = contrasts(with_twin, slopes[:, twice] * [1, 0.5, 0.5], rows)
    np.testing.assert_allclose(found[:, 0], contrasts(precision, slopes, rows)[:, 0], rtol=1e-4)
    assert not (found[1, 1:] < 1e3).any()


def test_an_arm_of_one_patient_has_no_degrees_of_freedom():
    precision = np.append(np.ones(7), 100)[:, None, None]
    assert contrasts(precision, np.arange(8.0)[:, None], np.column_stack([np.ones(8), np.arange(8) == 7]))[3] == 0


def test_weighing_adds_the_variance_between_patients():
    information, slopes = map(torch.tensor, random_units(np.random.default_rng(0), 5, 3))
    variance = torch.tensor([0.1, 0, 2], dtype=torch.float64)
    weighted = weigh(information[None], (information @ slopes[..., None])[None, ..., 0], variance)
    expected = (information.inverse() + variance.diag()).inverse()
    torch.testing.assert_close(weighted.precision[0], expected)
    torch.testing.assert_close(weighted.weighted_slopes[0], (expected @ slopes[..., None])[..., 0])


def test_slope_variance_is_recovered():
    rng, truth = np.random.default_rng(0), np.array([0.0, 0.02, 0.1])
    information = torch.eye(3, dtype=torch.float64).expand(400, 12, 3, 3) * 100
    slopes = rng.normal(0, np.sqrt(truth + 0.01), (400, 12, 3)) + rng.normal(0, 1, (400, 1, 3))
    design = unit_design(Regression(np.ones((12, 1)), np.arange(12)), 3)
    assert slope_variance(information, torch.tensor(100 * slopes), design, torch.arange(400)).numpy() == pytest.approx(
        truth, rel=0.1, abs=1e-3
    )


@given(seed=st.integers(0, 10**6), n_niches=st.integers(1, 4))
def test_scoring_settles_at_the_restricted_likelihoods_maximum(seed, n_niches):
    rng, rows = np.random.default_rng(seed), np.column_stack([np.ones(10), np.arange(10) % 2])
    information, slopes = map(np.stack, zip(*(random_units(rng, 10, n_niches) for _ in range(6)), strict=True))
    information, slopes, matrix = 3 * information, 1.5 * slopes, np.kron(rows, np.eye(n_niches))

    def deviance(variance):
        total = 0
        for own, outcome in zip(information, slopes.reshape(6, -1), strict=True):
            weight = block_diag(*np.linalg.inv(np.linalg.inv(own) + np.diag(variance)))
            fitted = matrix.T @ weight @ matrix
            residual = outcome - matrix @ np.linalg.solve(fitted, matrix.T @ weight @ outcome)
            total += residual @ weight @ residual + np.linalg.slogdet(fitted)[1] - np.linalg.slogdet(weight)[1]
        return total

    evidence = torch.tensor(information), torch.tensor(np.einsum("guij,guj->gui", information, slopes))
    design, variance = unit_design(Regression(rows, np.arange(10)), n_niches), torch.ones(n_niches).double()
    for _ in range(10):
        variance = scoring_step(*evidence, design, torch.arange(6), variance, variance >= 0)
    np.testing.assert_allclose(variance, minimize(deviance, np.ones(n_niches), bounds=[(0, 10)] * n_niches).x, 1e-2)


@given(seed=st.integers(0, 1000), sizes=st.tuples(st.integers(1, 5), st.integers(2, 5), st.integers(0, 3)))
def test_two_arms_apart_match_one_regression(seed, sizes):
    rng, n_niches = np.random.default_rng(seed), MIN_NICHES_FOR_ARMS_APART
    arm = rng.permutation(np.repeat([0, 1, 2], sizes)).repeat(2)
    precision, slopes = random_units(rng, len(arm), n_niches)
    precision[arm == 0, 0], precision[arm == 0, :, 0] = 0, 0
    responses = (np.matvec(precision, values) for values in (slopes, rng.standard_normal(slopes.shape)))
    weighted = Weighted(*(torch.tensor(values)[None] for values in (precision, *responses)))
    rows, arms = np.column_stack([arm < 2, arm == 1]).astype(float), tuple(np.flatnonzero(arm == k) for k in (0, 1))
    design = unit_design(Regression(rows, np.arange(len(arm)) // 2, arms=arms), n_niches)
    apart, together = (across_patients(weighted, one) for one in (design, replace(design, arms=())))
    assert apart.estimate[0, 0].isnan() and together.estimate[0, 0].isnan()
    for name, values in vars(apart).items():
        np.testing.assert_allclose(values[:, 1:], getattr(together, name)[:, 1:], 1e-5, 1e-7, err_msg=name)
