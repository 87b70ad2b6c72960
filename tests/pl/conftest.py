import numpy as np
import pytest
from helpers import analyse, simulate
from matplotlib import pyplot

import spide_scverse as spide


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def done():
    adata = simulate(n_pooled=20, n_condition=10, leakage=0.1)
    adata.uns["cell_type_colors"] = np.array(["#111111", "#222222", "#333333"])
    adata.uns["condition_colors"] = ["#aa0000", "#0000bb"]
    analyse(adata, {"sigma": (30, 60)})
    # A call that leakage moved by half is rare, so some are marked.
    table = adata.uns["spide"]["test"]["tables"]["pooled"]["triplet"]
    table["leak_suspect"] = table.index % 3 == 1
    spide.tl.gene_sets(adata, net={"a": adata.var_names[:12], "b": adata.var_names[12:24]}, progress=False)
    spide.tl.proximity(adata, sample_key="patient", condition="condition", progress=False)
    spide.tl.sensitivity(adata, progress=False)
    return adata
