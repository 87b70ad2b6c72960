import matplotlib
import pytest
from helpers import analyse, simulate
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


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
