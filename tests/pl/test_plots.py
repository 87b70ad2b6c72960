from functools import partial
from itertools import combinations

import numpy as np
import pytest
import spatialdata as sd
from helpers import analyse, simulate
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.text import Text
from plot_helpers import all_with_gid, every_plot, follow_up, strongest, texts, with_gid

import spide_scverse as spide
from spide_scverse.pl import _panels

MATH = r"$\nope$"


def test_qq_has_each_types_pvalues_in_its_colour(done):
    ax, table = spide.pl.qq(done, sigma=60), spide.get.results(done, sigma=60)
    for line, colour, (name, rows) in zip(
        ax.lines, done.uns["cell_type_colors"], table.groupby("index_type", observed=True), strict=False
    ):
        assert (line.get_label(), line.get_color()) == (name, colour)
        np.testing.assert_allclose(line.get_xydata()[0], -np.log10([0.5 / len(rows), rows["pvalue"].min()]))


def test_pairs_counts_the_calls_that_leakage_does_not_explain(done):
    ax, calls = spide.pl.pairs(done, test="pooled"), spide.get.results(done, test="pooled", fdr=0.05)
    assert calls["leak_suspect"].any() and "leakage could explain" in texts(ax.get_legend().get_texts())
    rows, columns, ratios = texts(ax.get_yticklabels()), texts(ax.get_xticklabels()), []
    for direction, sign in {"up": 1, "down": -1}.items():
        points, own = with_gid(ax, direction), calls[(sign * calls["estimate"] > 0) & ~calls["leak_suspect"]]
        drawn = {
            (rows[round(y)], columns[round(x)]): s
            for (x, y), s in zip(points.get_offsets(), points.get_sizes(), strict=True)
            if s
        }
        counts = own.groupby(["index_type", "niche_type"], observed=True).size()
        assert set(drawn) == set(counts.index)
        ratios += [drawn[pair] / n for pair, n in counts.items()]
    assert np.ptp(ratios) < 1e-9


def test_volcano_marks_suspects_and_keeps_its_labels_apart(done):
    ax, calls = spide.pl.volcano(done, test="pooled", n_labels=15), spide.get.results(done, test="pooled", fdr=0.05)
    for gid, rows in {"q ≤ 0.05": ~calls["leak_suspect"], "leakage could explain": calls["leak_suspect"]}.items():
        expected = np.column_stack([calls["log2fc"], -np.log10(calls["pvalue"])])[rows]
        np.testing.assert_allclose(with_gid(ax, gid).get_offsets(), expected)
    ax.figure.canvas.draw()
    named, shown = calls[~calls["leak_suspect"]].nsmallest(15, "pvalue"), [t for t in ax.texts if t.get_visible()]
    assert texts(ax.texts) == [f"{row.gene}\nin {row.index_type}\nnear {row.niche_type}" for row in named.itertuples()]
    assert len(shown) >= 10 and not any(a.overlaps(b) for a, b in combinations(map(Text.get_window_extent, shown), 2))


def test_volcano_takes_another_column_and_puts_wild_rows_at_its_edge(done):
    adata, calls = done.copy(), spide.get.results(done, fdr=0.05)
    table = adata.uns["spide"]["test"]["tables"]["condition"]["triplet"]
    table.loc[table["pvalue"].idxmax(), "estimate_per_sd"] = -90
    ax = spide.pl.volcano(adata, x="estimate_per_sd")
    assert sorted(with_gid(ax, "q ≤ 0.05").get_offsets()[:, 0]) == sorted(
        calls.query("~leak_suspect")["estimate_per_sd"]
    )
    assert "per SD" in ax.get_xlabel() and ax.get_xlim()[0] > -9
    assert "off the scale (1)" in texts(ax.get_legend().get_texts())
    with pytest.raises(ValueError, match="Did you mean 'log2fc'"):
        spide.pl.volcano(done, x="log2FC")


def test_plots_do_not_rely_on_the_order_of_the_rows(done, monkeypatch):
    def seen():
        axes = spide.pl.qq(done), spide.pl.volcano(done), spide.pl.bandwidths(done)
        return axes[0].lines[0].get_xydata().tolist(), texts(axes[1].texts), texts(axes[2].get_yticklabels())

    expected, results = seen(), spide.get.results
    monkeypatch.setattr(spide.get, "results", lambda *data, **asked: results(*data, **asked)[::-1])
    assert seen() == expected


def test_pairs_draws_proximity(done):
    for contrast, name in ((None, "treated - control"), ("pooled", "pooled")):
        ax = spide.pl.pairs(done, test="proximity", contrast=contrast, fdr=0.5)
        table = spide.get.results(done, test="proximity").query(f"contrast == {name!r}")
        rows, columns = texts(ax.get_yticklabels()), texts(ax.get_xticklabels())
        at = [(columns.index(row.niche_type), rows.index(row.index_type)) for row in table.itertuples()]
        colours = with_gid(ax, "log2fc").get_array()
        assert colours.count() == len(table) and [colours[y, x] for x, y in at] == table["log2fc"].tolist()
        dots = set(map(tuple, with_gid(ax, "calls").get_offsets().tolist()))
        assert dots == {pair for pair, qvalue in zip(at, table["qvalue"], strict=True) if qvalue <= 0.5}
    assert dots and "neighbours" in spide.pl.volcano(done, test="proximity").get_xlabel()
    assert texts(spide.pl.pairs(done, test="proximity", index="type_1").get_yticklabels()) == ["type_1"]


@pytest.mark.parametrize("test", ["celltype", "overall"])
def test_volcano_of_a_flat_test(done, test):
    ax, table = spide.pl.volcano(done, test=test), spide.get.results(done, test=test)
    assert ax.get_xlim()[1] > table["log2fc"].abs().max() and ax.get_xlabel() == "log₂ fold change"


def test_niche_draws_a_section_to_scale(done, monkeypatch):
    own = (done.obs["section"] == "P03-1").to_numpy()
    density, xy = np.log1p(spide.get.niches(done, sigma=60)["type_1"][own]).to_numpy(), done.obsm["spatial"][own]
    ax = spide.pl.niche(done, niche="type_1", sigma=60, sections="P03-1")
    np.testing.assert_allclose(ax.collections[0].get_array(), np.sort(density), rtol=2 * np.finfo(np.float32).eps)
    np.testing.assert_allclose(ax.collections[0].get_offsets(), (xy - xy.min(0))[density.argsort()], atol=1e-5)
    assert f"{np.ptp(with_gid(ax, 'scale bar').get_xdata()):g} µm" in texts(ax.texts)
    monkeypatch.setattr(_panels, "MAX_POINTS", 100)
    pixels = spide.pl.niche(done, niche="type_1", sigma=60, sections="P03-1").collections[0].get_array()
    assert pixels.size < own.sum() / 2 and pixels.mean() == pytest.approx(density.mean(), rel=0.1)


def test_spatial_sets_the_arms_side_by_side(done):
    triplet = strongest(done)
    ax, cells = spide.pl.spatial(done, **triplet), done[done.obs["cell_type"] == triplet["index"]]
    largest = {arm: rows["section"].mode()[0] for arm, rows in cells.obs.groupby("condition", observed=True)}
    assert texts(ax.texts)[:2] == [f"{arm}, {section}" for arm, section in largest.items()]
    library, (left, right) = np.ravel(cells.X.sum(1)), all_with_gid(ax, "index")
    expression = np.log1p(cells[:, triplet["gene"]].X.toarray().ravel() / library * np.median(library))
    np.testing.assert_allclose(right.get_array(), np.sort(expression[cells.obs["section"] == largest["treated"]]))
    assert left.get_offsets()[:, 0].max() < right.get_offsets()[:, 0].min()
    neighbours, own = all_with_gid(ax, "neighbours")[0], (done.obs["section"] == largest["control"]).to_numpy()
    xy = done.obsm["spatial"][own] - done.obsm["spatial"][own].min(0)
    np.testing.assert_allclose(neighbours.get_offsets(), xy[done.obs["cell_type"][own] == triplet["niche"]], atol=1e-4)
    assert all_with_gid(ax, "niche")[0].get_zorder() < neighbours.get_zorder() < left.get_zorder()


def test_spatial_draws_a_crowded_section_as_pixels_under_contours(done, monkeypatch):
    monkeypatch.setattr(_panels, "MAX_POINTS", 30)
    ax = spide.pl.spatial(done, **strongest(done), sections="P03-1")
    assert with_gid(ax, "index").get_array().ndim == 2 and not with_gid(ax, "niche").filled
    assert len(with_gid(ax, "neighbours").get_offsets()) == 30


def test_spatial_and_both_views_of_a_triplet_are_at_the_bandwidth_of_its_row(done):
    for _, row in spide.get.results(done).drop_duplicates("sigma").iterrows():
        triplet = {"gene": row["gene"], "index": row["index_type"], "niche": row["niche_type"]}
        views = spide.pl.spatial, spide.pl.triplet, partial(spide.pl.triplet, adjusted=False)
        assert {view(done, **triplet).get_title().split()[-2] for view in views} == {f"{row['sigma']:g}"}
    assert "near type_1" in spide.pl.spatial(done, gene="gene_0", index="type_1", niche="type_1").get_title()


def test_the_raw_view_has_each_patients_plain_means(done):
    triplet = strongest(done)
    ax, cells = spide.pl.triplet(done, **triplet, sigma=60, adjusted=False), done.obs["cell_type"] == triplet["index"]
    table = done.obs.assign(
        y=done[:, triplet["gene"]].X.toarray().ravel(), x=spide.get.niches(done, sigma=60)[triplet["niche"]]
    )
    for patient, own in table[cells].groupby("patient", observed=True):
        ordered = own.sort_values("x")["y"].to_numpy()
        means = [part.mean() for part in np.split(ordered, np.round(len(own) * np.arange(1, 5) / 5).astype(int))]
        np.testing.assert_allclose(with_gid(ax, patient).get_ydata(), means)
    assert ax.get_ylabel() == "Mean count per cell" and ax.get_ylim()[0] == 0


def test_triplet_has_a_line_per_patient_that_follows_its_points(done):
    ax, slopes = spide.pl.triplet(done, **strongest(done)), spide.get.slopes(done, **strongest(done))
    for row in slopes.itertuples():
        line = with_gid(ax, row.sample)
        np.testing.assert_allclose(line.get_ydata(), row.slope * line.get_xdata())
        assert line.get_color() == done.uns["condition_colors"][row.condition == "treated"]
    of_points = [np.polyfit(*points.get_offsets().T, 1)[0] for points in ax.collections]
    assert np.corrcoef(of_points, slopes["slope"])[0, 1] > 0.9


def test_slopes_has_each_patients_interval(done):
    ax, slopes = spide.pl.slopes(done, **strongest(done)), spide.get.slopes(done, **strongest(done))
    slopes = slopes.set_index("sample").loc[texts(ax.get_yticklabels())]
    ends = np.array(ax.collections[0].get_segments())[..., 0]
    np.testing.assert_allclose(ends, slopes[["slope"]].to_numpy() + np.outer(slopes["se"], [-1.96, 1.96]), atol=1e-3)
    assert [to_hex(colour) for colour in ax.collections[0].get_colors()] == 4 * ["#aa0000"] + 4 * ["#0000bb"]


def test_bandwidths_has_the_statistic_at_each(done):
    ax, triplet = spide.pl.bandwidths(done, n=3), tuple(strongest(done).values())
    stat = [
        spide.get.results(done, sigma=s).set_index(["gene", "index_type", "niche_type"])["stat"][triplet]
        for s in (30, 60)
    ]
    np.testing.assert_allclose(ax.images[0].get_array()[0], stat)
    assert texts(ax.get_xticklabels()) == ["30", "60"] and len(ax.get_yticklabels()) == 3


def test_gene_sets_has_the_strongest(done):
    ax, table = spide.pl.gene_sets(done, test="celltype", n=4), spide.get.results(done, test="gene_sets")
    top = table.query("test == 'celltype'").head(4)
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], top[["ci_low", "ci_high"]])
    assert [label[0] for label in texts(ax.get_yticklabels())] == top["gene_set"].tolist()


@pytest.mark.parametrize("design", ["three_groups", "continuous", "paired_groups"])
def test_every_plot_takes_an_axes_a_spatialdata_and_dollar_signs(design):
    adata = simulate(design=design, n_samples=12, n_cells=300, effect=1)
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(lambda name: name + MATH)
    adata.obs[["patient", "section"]] = adata.obs[["patient", "section"]].astype(str) + MATH
    adata.var_names += MATH
    arguments = {"three_groups": {"reference": "control"}, "paired_groups": {"interaction": "group"}}.get(design, {})
    follow_up(analyse(adata, **arguments), MATH)
    sdata = sd.SpatialData(tables={"table": sd.models.TableModel.parse(adata)})
    for function, arguments in every_plot(adata):
        ax = pyplot.subplots()[1]
        assert function(sdata, ax=ax, **arguments) is ax
        ax.figure.canvas.draw()
        has_label = any(MATH in text.get_text() for text in ax.figure.findobj(Text))
        assert has_label or function is spide.pl.power, function.__name__
        pyplot.close(ax.figure)


def test_plots_say_when_there_is_nothing_to_draw(done):
    assert texts(spide.pl.pairs(done, fdr=0).texts) == ["No call at a false discovery rate of 0"]
    assert "no call" in spide.pl.volcano(done, fdr=0).get_title()
    adata = done.copy()
    spide.tl.test(adata, min_samples=9)
    for function in (spide.pl.qq, spide.pl.volcano, spide.pl.bandwidths):
        assert "tested" in function(adata).texts[0].get_text()


def test_misspelt_names_are_refused(done):
    with pytest.raises(ValueError, match="Did you mean 'type_"):
        spide.pl.volcano(done, index="typ_1")
    with pytest.raises(ValueError, match="Did you mean 'P0"):
        spide.pl.niche(done, niche="type_1", sections="P3-1")


def test_a_plot_keeps_what_the_backend_sets_as_it_loads(done, monkeypatch):
    subplots = pyplot.subplots
    monkeypatch.setattr(pyplot, "subplots", lambda **size: pyplot.rcParams.update(interactive=True) or subplots(**size))
    with pyplot.rc_context():
        spide.pl.qq(done)
        assert pyplot.isinteractive() and pyplot.rcParams["text.parse_math"]


def test_labels_that_begin_with_an_underscore_stay_in_legends(adata):
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories({"control": "_ctrl"})
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type_2": "_other"})
    analyse(adata)
    triplet = {"gene": "gene_1", "index": "type_0", "niche": "type_1"}
    for ax in (spide.pl.slopes(adata, **triplet), spide.pl.triplet(adata, **triplet)):
        assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_ctrl", "treated"]
    assert "_other" in [text.get_text() for text in spide.pl.qq(adata).get_legend().get_texts()]
