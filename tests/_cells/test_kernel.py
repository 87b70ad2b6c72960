import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import ORACLES, direct_niches, niches, shared_file
from hypothesis import given
from hypothesis import strategies as st

import spide_scverse as spide
from spide_scverse._cells.kernel import section_niches


def log_niches(points, **arguments):
    adata = AnnData(obs=points[["cell_type"]].rename(index=str), obsm={"spatial": points[["x", "y"]].to_numpy()})
    return np.log1p(spide.get.niches(niches(adata, library_key=None, **arguments)))


@pytest.mark.parametrize("edge", ["diggle", "uniform", "none"])
def test_matches_spatstat(edge):
    points = pd.read_csv(ORACLES / "niches_sigma25.csv")
    expected = np.log1p(points[[f"{edge}_A", f"{edge}_B"]])
    np.testing.assert_allclose(log_niches(points, sigma=25, edge=edge), expected, atol=1e-4, rtol=0)


def test_matches_spatstat_on_a_clustered_pattern():
    points, oracle = (pd.read_csv(shared_file(f"oracle/{name}.csv")) for name in ("points", "densityfun"))
    for (sigma, corrected, diggle), expected in oracle.groupby(["sigma", "edge", "diggle"]):
        found = log_niches(points, sigma=sigma, edge="diggle" if diggle else "uniform" if corrected else "none")
        np.testing.assert_allclose(found, np.log1p(expected[found.columns]), atol=1e-4, rtol=0)


@given(seed=st.integers(0, 10**6), sigma=st.floats(2, 400), width=st.floats(100, 3000), n=st.integers(20, 400))
def test_matches_the_definition(seed, sigma, width, n):
    rng = np.random.default_rng(seed)
    xy, niche = rng.uniform(0, (width, 100), (n, 2)), rng.integers(3, size=n)
    found = section_niches(xy, np.eye(4)[niche], sigma, "diggle")
    np.testing.assert_allclose(np.log1p(found), np.log1p(direct_niches(xy, niche, 4, sigma)), atol=1e-4, rtol=0)
    assert not found[:, 3].any()


def test_a_dense_section_over_several_patches_and_chunks():
    rng = np.random.default_rng(0)
    xy, niche = rng.uniform(0, (1700, 40), (5500, 2)), rng.integers(2, size=5500)
    found = section_niches(xy, np.eye(2)[niche], 10, "diggle")
    np.testing.assert_allclose(np.log1p(found), np.log1p(direct_niches(xy, niche, 2, 10)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("xy", [[[3.0, 4.0]], [[0.0, 0.0], [10.0, 0.0]]])
def test_a_section_with_no_area_has_finite_niches(xy):
    found = section_niches(np.array(xy), np.ones((len(xy), 1)), 30, "diggle")
    assert np.isfinite(found).all() and (found >= 0.5).all()
