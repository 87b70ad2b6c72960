import threading

import pytest

from spide_scverse._run.threads import MIN_ROWS_FOR_A_THREAD, largest_first

LARGE = MIN_ROWS_FOR_A_THREAD


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("sizes", [[], [3, 1, 2], [LARGE, 5, 3 * LARGE, 0, 2 * LARGE, 5]])
def test_results_keep_the_order_of_their_items(sizes, n_jobs):
    assert largest_first(len, [range(size) for size in sizes], n_jobs) == sizes


def test_large_items_run_side_by_side_and_small_ones_in_one_thread():
    both_started = threading.Barrier(2, timeout=60)

    def work(item):
        if len(item) >= LARGE:
            both_started.wait()
        return threading.get_ident()

    first, second, *small = largest_first(work, [range(size) for size in [LARGE, LARGE, *range(50)]], 4)
    assert first != second and len(set(small)) == 1
