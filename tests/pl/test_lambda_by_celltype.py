import numpy as np
from helpers import analyse, simulate
from matplotlib import pyplot

import spide_scverse as spide


def texts(labels):
    return [label.get_text() for label in labels]


def test_each_point_is_a_lambda_on_its_types_row(adata):
    analyse(adata, {"sigma": (30, 60)})
    given = pyplot.subplots()[1]
    ax = spide.pl.lambda_by_celltype(adata, test="pooled", ax=given)
    assert ax is given and list(ax.lines[0].get_xdata()) == [1, 1]
    names, table = texts(ax.get_yticklabels()), spide.get.lambda_by_celltype(adata, test="pooled")
    for points, (sigma, part) in zip(ax.collections, table.groupby("sigma"), strict=True):
        assert points.get_label() == f"σ = {sigma:g} µm"
        drawn = {names[round(y)]: x for x, y in points.get_offsets().tolist()}
        assert drawn == dict(zip(part["index_type"], part["lambda"], strict=True))
    cells = adata.obs["cell_type"].value_counts()
    assert texts(ax.child_axes[0].get_yticklabels()) == [f"8 of 8 samples, {cells[name]:,} cells" for name in names]


def test_the_nulls_range_lies_behind_each_point(clean):
    adata = clean.copy()
    spide.tl.calibrate(adata, n=3, rng=0, progress=False)
    (points, ranges), table = spide.pl.lambda_by_celltype(adata).collections, spide.get.lambda_by_celltype(adata)
    segments = np.array(ranges.get_segments())
    np.testing.assert_allclose(segments[..., 0], table[["null_low", "null_high"]])
    np.testing.assert_allclose(segments[:, 0, 1], points.get_offsets()[:, 1])
    assert ranges.get_zorder() < points.get_zorder() and "block" in ranges.get_label()


def test_labels_are_not_mathtext():
    adata = simulate(design="three_groups", n_samples=9)
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type_0": r"$\nope$"})
    adata.obs["condition"] = adata.obs["condition"].cat.rename_categories({"treated": r"$\nope$"})
    for kept in (adata, adata[adata.obs["condition"] != "combined"].copy()):
        ax = spide.pl.lambda_by_celltype(analyse(kept, reference="control"))
        ax.figure.canvas.draw()
        assert r"$\nope$" in texts(ax.get_yticklabels())
        assert r"$\nope$ - control" in " ".join([ax.get_title(), *texts(ax.get_legend().get_texts())])


def test_it_says_when_nothing_was_tested(clean):
    adata = clean.copy()
    spide.tl.test(adata, min_samples=9)
    ax = spide.pl.lambda_by_celltype(adata)
    assert texts(ax.texts) == ["No triplet was tested"] and np.isfinite(ax.get_xlim()).all()
