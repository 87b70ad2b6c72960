"""The plots of spots, intensities and survival."""

import numpy as np
import pytest
from helpers import analyse, simulate
from matplotlib.text import Text
from plot_helpers import all_with_gid, every_plot, follow_up, strongest, with_gid

import spide_scverse as spide


def words(adata):
    """All that each plot writes."""
    for function, arguments in every_plot(adata):
        yield function.__name__, " ".join(text.get_text() for text in function(adata, **arguments).figure.findobj(Text))


def test_spots_are_called_spots_and_weighted_by_their_share():
    adata = simulate(spots=True, n_cells=250, effect=1)
    follow_up(analyse(adata, {"cluster_key": None, "proportions_key": "proportions", "sigma": 150}))
    written, triplet = dict(words(adata)), strongest(adata)
    assert "per spot" in written["triplet"] and " spots" in written["lambda_by_celltype"]
    assert not any("cell" in text for text in written.values())

    share = (adata.obsm["proportions"][triplet["index"]] / adata.obsm["proportions"].sum(axis=1)).to_numpy()
    own = (adata.obs["patient"] == "P00").to_numpy() & (share > 0)
    counts, niche = adata[:, triplet["gene"]].X.toarray().ravel(), spide.get.niches(adata)[triplet["niche"]].to_numpy()
    lowest = np.flatnonzero(own)[niche[own].argsort()[: round(own.sum() / 5)]]
    drawn = with_gid(spide.pl.triplet(adata, **triplet, adjusted=False), "P00").get_ydata()[0]
    assert drawn == pytest.approx(np.average(counts[lowest], weights=share[lowest]))
    areas = all_with_gid(spide.pl.spatial(adata, **triplet, sections="P00-1"), "index")[0].get_sizes()
    np.testing.assert_allclose(np.sort(areas), np.sort(share[own]) / share[own].max(), rtol=1e-5)

    ax = spide.pl.triplet(adata, **triplet)
    of_points = [np.polyfit(*drawn.get_offsets().T, 1)[0] for drawn in ax.collections]
    of_lines = [np.polyfit(*line.get_data(), 1)[0] for line in ax.lines if line.get_gid()]
    assert 0.7 < np.polyfit(of_lines, of_points, 1)[0] < 1.5


def test_intensities_are_drawn_in_their_own_units_and_survival_as_excess_events():
    adata = simulate(measure="intensity", mean_count=10, n_samples=10, n_cells=300)
    number = adata.obs["patient"].cat.codes
    adata.obs = adata.obs.assign(days=100.0 * (number + 1), died=number != 3)
    follow_up(analyse(adata, measure="intensity", condition="days", event="died"))
    written, triplet = " ".join(text for _, text in words(adata)), strongest(adata)
    assert "Mean intensity per cell" in written and "Excess events (died)" in written
    assert not any(word in written for word in ("count", "expression", "normalised", "days"))
    own = (adata.obs["section"] == "P00-1") & (adata.obs["cell_type"] == triplet["index"])
    colours = all_with_gid(spide.pl.spatial(adata, **triplet, sections="P00-1"), "index")[0].get_array()
    np.testing.assert_allclose(colours, np.sort(adata[own, triplet["gene"]].X.toarray().ravel()))
