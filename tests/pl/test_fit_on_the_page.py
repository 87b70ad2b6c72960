"""Plots in the small panels of a journal's figure."""

import pickle
import re
from io import BytesIO
from itertools import batched, combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from plot_helpers import every_plot, strongest, with_gid

import spide_scverse as spide
from spide_scverse.pl._room import text_width, wrap


def six_panels(layout="constrained"):
    return pyplot.subplots(2, 3, figsize=(7.2, 4.8), layout=layout)


def assert_printable(figure, monkeypatch):
    """All that is written has 5 pt, lies on the page and touches nothing else; no panel has collapsed."""
    figure.draw_without_rendering()
    written, draw = {}, Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            written[text] = Text.get_window_extent(text).padded(-1)

    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", record)
        figure.set_layout_engine("none")
        figure.draw_without_rendering()
    assert len(written) > 6 * len(figure.axes)
    assert [text for text in written if text.get_fontsize() < 5] == []
    assert [text for text, box in written.items() if not all(figure.bbox.contains(*at) for at in box.corners())] == []
    upright = [text for text in written if text.get_rotation() % 90 == 0]
    assert [(a, b) for a, b in combinations(upright, 2) if written[a].overlaps(written[b])] == []
    for ax in figure.axes:
        for cells in (points for points in ax.collections if not ax.axison and points.get_rasterized()):
            drawn = ax.transData.transform(cells.get_offsets())
            assert [text for text, box in written.items() if box.count_contains(drawn)] == []
        assert ax.get_position(original=True).size.min() * 4.8 > 0.6
        assert not ax.get_legend() or not any(ax.get_legend().get_window_extent().overlaps(a.bbox) for a in figure.axes)


def test_every_plot_fits_a_sixth_of_a_page(done, monkeypatch):
    for plots in batched(every_plot(done), 6, strict=False):
        with pyplot.rc_context({"font.size": 7}):
            figure, axes = six_panels()
            for (function, arguments), ax in zip(plots, axes.flat, strict=False):
                function(done, ax=ax, **arguments)
        for unused in axes.flat[len(plots) :]:
            unused.remove()
        assert_printable(figure, monkeypatch)


def test_the_manuals_figure(tmp_path, monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs/figures.md").read_text("utf-8"), {}
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    assert_printable(names["figure"], monkeypatch)
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_sizes_follow_rcparams_and_the_axes(done):
    def sizes(ax=None, **parameters):
        with pyplot.rc_context(parameters):
            ax = spide.pl.qq(done, ax=ax)
        written = ax.title, ax.get_legend().get_texts()[0]
        return np.array([ax.lines[0].get_markersize(), ax.lines[0].get_linewidth(), *map(Text.get_fontsize, written)])

    usual = sizes()
    own = sizes(**{"lines.markersize": 12, "lines.linewidth": 3, "axes.titlesize": 13, "legend.fontsize": 11})
    np.testing.assert_allclose(own, [*2 * usual[:2], 13, 11])
    assert (sizes(six_panels()[1][0, 0])[:2] < 0.8 * usual[:2]).all()


def test_triangles_keep_to_their_squares_when_the_figure_shrinks(done):
    ax = spide.pl.pairs(done, test="pooled", ax=pyplot.subplots()[1], legend=False)
    ax.figure.set_size_inches(1, 1)
    ax.figure.draw_without_rendering()
    square = ax.bbox.width / 3 * 72 / ax.figure.dpi
    assert 0.2 * square < with_gid(ax, "up").get_sizes().max() ** 0.5 <= 0.5001 * square


def test_markers_and_legends_are_the_users_to_choose(done):
    for function, arguments in every_plot(done):
        if "marker_size" in function.__doc__:
            ax = function(done, marker_size=17, legend=False, **arguments)
            ax.figure.draw_without_rendering()
            areas = [line.get_markersize() ** 2 for line in ax.lines]
            areas += [points.get_sizes().max(initial=0) for points in ax.collections if hasattr(points, "get_sizes")]
            assert max(areas) == pytest.approx(17**2) and ax.get_legend() is None, function.__name__
    ax = spide.pl.qq(done, legend="upper left")
    assert ax.bbox.contains(*ax.get_legend().get_window_extent().max)
    assert spide.pl.qq(done, legend={"title": "Type"}).get_legend().get_title().get_text() == "Type"
    with pytest.raises(ValueError, match="marker_size"):
        spide.pl.qq(done, marker_size=-1)
    with pytest.raises(TypeError, match="legend=3"):
        spide.pl.qq(done, legend=3)


def test_what_the_user_changes_afterwards_stays(done):
    figure, axes = six_panels("tight")
    for ax in axes[0]:
        spide.pl.slopes(done, ax=ax, **strongest(done))
    axes[0, 0].set_title("Mine")
    axes[0, 0].tick_params(labelsize=4)
    axes[0, 1].clear()
    figure = pickle.loads(pickle.dumps(figure))
    figure.savefig(BytesIO(), format="svg", bbox_inches="tight")
    assert figure.axes[0].get_title() == "Mine" and figure.axes[0].get_yticklabels()[0].get_fontsize() == 4
    assert figure.axes[1].get_title() == "" and "\n" in figure.axes[2].get_title()


def test_cropping_a_vector_file_keeps_the_resolution_of_its_points(done):
    def images(**cropping):
        saved = BytesIO()
        spide.pl.volcano(done).figure.savefig(saved, format="pdf", dpi=300, **cropping)
        return [int(width) for width in re.findall(rb"/Width (\d+)", saved.getvalue())]

    assert images(bbox_inches="tight") == pytest.approx(images(), abs=3) != []


@given(st.lists(st.text("ab_W", min_size=1, max_size=6), min_size=1, max_size=12), st.floats(70, 300))
def test_wrapping_loses_nothing_and_keeps_to_the_width(words, width):
    font = FontProperties(size=10)
    wrapped = wrap(" ".join(words), width, font)
    assert wrapped.split() == words and text_width(wrapped, font) <= width
