import threading
import weakref

import numpy as np
import pytest

from spide_scverse._cells.idle_threads import map_with_help
from spide_scverse._fit.cohort import Resources
from spide_scverse._fit.workers import threads


def in_a_pool(n_jobs, function, items):
    with threads(Resources(n_jobs=n_jobs)) as workers:
        return workers.submit(map_with_help, function, items).result()


def test_idle_threads_take_items():
    all_started = threading.Barrier(3, timeout=60)
    assert sorted(in_a_pool(3, lambda _: all_started.wait(), range(3))) == [0, 1, 2]


@pytest.mark.parametrize("n_jobs", [1, 2, 5])
def test_nested_work_keeps_its_order_and_stays_within_the_pool(n_jobs):
    used = set()

    def cell(row, column):
        used.add(threading.get_ident())
        return row, column

    table = in_a_pool(n_jobs, lambda row: map_with_help(lambda column: cell(row, column), range(7)), range(6))
    assert table == [[(row, column) for column in range(7)] for row in range(6)]
    assert len(used) <= n_jobs


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_an_error_reaches_the_caller(n_jobs):
    with pytest.raises(IndexError, match="out of range"):
        in_a_pool(n_jobs, [1, 2].__getitem__, [0, 5, 1])


def test_help_that_is_still_queued_holds_no_items():
    def block():
        items = [np.ones(1), np.ones(1)]
        references = [weakref.ref(item) for item in items]
        map_with_help(len, items)
        del items
        return [reference() for reference in references]

    with threads(Resources(n_jobs=1)) as workers:
        assert workers.submit(block).result() == [None, None]
