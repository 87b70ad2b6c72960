import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spide_scverse._arrays import group_codes, stable_order


@given(st.integers(0, 1000), st.integers(0, 300), st.lists(st.sampled_from([1, 3, 50, 10**12]), min_size=1, max_size=3))
def test_group_codes_number_the_distinct_rows_in_order(seed, n, ranges):
    keys = np.random.default_rng(seed).integers(-1, ranges, (n, len(ranges)))
    np.testing.assert_array_equal(group_codes(*keys.T), np.unique(keys, axis=0, return_inverse=True)[1])


@given(st.integers(0, 1000), st.integers(0, 3000), st.integers(0, 4))
def test_the_stable_order_is_numpys(seed, n, decimals):
    values = np.random.default_rng(seed).random(n).round(decimals)
    np.testing.assert_array_equal(stable_order(values), values.argsort(kind="stable"))
