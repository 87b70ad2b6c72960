import os

import matplotlib
import pytest
from helpers import analyse, simulate
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Each worker has one core, so torch and numpy get one thread in it."""
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"))


@pytest.fixture(scope="session")
def cohort():
    return simulate(leakage=0.1, slope_variation=0.03)


@pytest.fixture
def adata(cohort):
    return cohort.copy()


@pytest.fixture(scope="session")
def clean(cohort):
    """The small cohort, analysed. Tests must not change it."""
    return analyse(cohort.copy())
