import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spide_scverse._arrays import by_group, group_codes, stable_order


@given(st.integers(0, 1000), st.integers(0, 300), st.lists(st.sampled_from([1, 3, 50, 10**12]), min_size=1, max_size=3))
def test_group_codes_number_the_distinct_rows_in_order(seed, n, ranges):
    keys = np.random.default_rng(seed).integers(-1, ranges, (n, len(ranges)))
    np.testing.assert_array_equal(group_codes(*keys.T), np.unique(keys, axis=0, return_inverse=True)[1])


@given(st.integers(0, 1000), st.integers(0, 3000), st.integers(0, 4))
def test_the_stable_order_is_numpys(seed, n, decimals):
    values = np.random.default_rng(seed).random(n).round(decimals)
    np.testing.assert_array_equal(stable_order(values), values.argsort(kind="stable"))


@given(st.integers(0, 1000), st.integers(0, 3000), st.sampled_from([1, 127, 128, 129, 40000]))
def test_groups_and_tie_breakers_sort_as_numpy_does(seed, n, n_groups):
    rng = np.random.default_rng(seed)
    keys, groups = rng.random((3, n)).round(1), rng.integers(-1, n_groups + 1, n)
    np.testing.assert_array_equal(by_group(groups, stable_order(keys[2], *keys[:2])), np.lexsort((*keys, groups)))
