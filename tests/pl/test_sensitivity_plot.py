import numpy as np
import pytest
from matplotlib import pyplot

import spide_scverse as spide


@pytest.fixture(scope="module")
def retested(clean):
    adata = clean.copy()
    adata.obs["$_half"] = adata.obs["subtype"].where(adata.obs["cell_type"] != "type_1")
    spide.tl.sensitivity(adata, within="$_half", covariates="age", fdr=0.5, progress=False)
    return adata


def test_each_mark_is_the_outcome_in_the_table(retested):
    ax = spide.pl.sensitivity(retested, test="pooled", n=100)
    ax.figure.draw_without_rendering()
    calls = spide.get.sensitivity(retested, test="pooled", level="call")
    checks = [" ".join(name.get_text().split()) for name in ax.get_xticklabels()]
    drawn = np.full((len(calls), len(checks)), "", object)
    for line in ax.lines:
        drawn[line.get_ydata(), line.get_xdata()] = line.get_label()
    np.testing.assert_array_equal(drawn, calls[checks].to_numpy(object))
    assert len(checks) == 3 and len(np.unique(drawn)) > 2
    assert [name.get_text().split()[0] for name in ax.get_yticklabels()] == calls["gene"].tolist()
    assert f"{calls['survives'].sum()} of {len(calls)} calls" in ax.get_title()


def test_a_small_panel_at_seven_points(retested):
    with pyplot.rc_context({"font.size": 7}):
        figure, ax = pyplot.subplots(figsize=(2.4, 2.2), layout="constrained")
        spide.pl.sensitivity(retested, test="pooled", ax=ax)
    figure.draw_without_rendering()
    names = ax.get_yticklabels()
    boxes = [name.get_window_extent() for name in names]
    assert len(names) >= 3 and all(5 <= name.get_size() <= 7 for name in [*names, *ax.get_xticklabels()])
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    whole = ax.get_tightbbox()
    assert (whole.min >= -1).all() and (whole.max <= figure.bbox.max + 1).all()


def test_without_calls_it_says_so(clean):
    spide.tl.sensitivity(adata := clean.copy(), fdr=0, progress=False)
    assert "no such call" in spide.pl.sensitivity(adata).texts[0].get_text()
