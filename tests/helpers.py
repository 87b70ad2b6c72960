"""What the tests share: a small cohort, the three steps in one call, and comparisons of results."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import spide_scverse as spide

ORACLES = Path(__file__).parent / "oracles"
TRIPLET = ["gene", "index_type", "niche_type", "contrast"]
SMALL = {"n_samples": 8, "n_cells": 500, "n_types": 3, "n_genes": 40, "n_pooled": 4, "n_condition": 4, "mean_count": 2}


def simulate(**arguments):
    return spide.datasets.simulate(**SMALL | {"effect": 0.6, "patient_shift": 0.3, "rng": 1} | arguments)


def niches(data, **arguments):
    spide.tl.niches(data, **{"cluster_key": "cell_type", "library_key": "section", "sigma": 30} | arguments)
    return data


def fit(data, **arguments):
    spide.tl.fit(data, **{"sample_key": "patient", "condition": "condition", "progress": False} | arguments)
    return data


def analyse(data, niche_arguments=None, **arguments):
    spide.tl.test(fit(niches(data, **niche_arguments or {}), **arguments))
    return data


def by_triplet(table, rename=None):
    labels = table[TRIPLET].astype(str).replace(rename or {})
    return table.drop(columns=TRIPLET).set_axis(pd.MultiIndex.from_frame(labels)).sort_index()


def assert_same_results(data, expected, tolerance=1e-3, rename=None):
    """The same triplets, with estimates equal to a share of a standard error, and the same statistics."""
    for test in ("pooled", "condition"):
        found, wanted = (spide.get.results(of, test=test) for of in (data, expected))
        found, wanted = by_triplet(found), by_triplet(wanted, rename)
        pd.testing.assert_index_equal(found.index, wanted.index)
        assert len(found) > 0
        assert (abs(found["estimate"] - wanted["estimate"]) / wanted["se"]).max() < tolerance
        np.testing.assert_allclose(found["stat"], wanted["stat"], atol=5 * tolerance)


def planted(adata, test="condition"):
    """The results of the planted effects, with the true estimate as `truth`."""
    truth = by_triplet(adata.uns["truth"].query("test == @test"))["estimate"].rename("truth")
    return by_triplet(spide.get.results(adata, test=test)).join(truth, how="right")


def assert_recovered(adata, test="condition", recall=1, bias=0.1, errors=3):
    """The planted effects are called, each within so many standard errors of its size, and right on average."""
    rows = planted(adata, test)
    assert (rows["qvalue"] < 0.05).mean() >= recall
    rows = rows.dropna(subset="estimate")
    assert (abs(rows["estimate"] - rows["truth"]) < errors * rows["se"]).all()
    assert (rows["estimate"] / rows["truth"]).mean() == pytest.approx(1, abs=bias)


def direct_niches(xy, niche, n_niches, sigma):
    """The definition, with Diggle's edge correction, one cell at a time."""
    from scipy.stats import norm

    inside = (norm.cdf(xy.max(0), xy, sigma) - norm.cdf(xy.min(0), xy, sigma)).prod(1)
    kernels = (np.exp(-((xy - cell) ** 2).sum(1) / (2 * sigma**2)) / (2 * inside) for cell in xy)
    return np.array([np.bincount(niche, kernel, n_niches) for kernel in kernels])


def shared_file(name):
    """A public data set that lies beside the repository, where it does."""
    path = Path(__file__).parents[2] / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is not at hand")
    return path
