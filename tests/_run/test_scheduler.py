import io
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import import_module

import anndata as ad
import numpy as np
import pytest
import torch
import zarr
from distributed import Client, LocalCluster, WorkerPlugin
from helpers import analyse, assert_same_results, simulate
from tqdm import tqdm

import spide_scverse as spide
from spide_scverse._analyses.resumed import resume
from spide_scverse._cells import evidence, slabs, solver, sums
from spide_scverse._cells.block import Block
from spide_scverse._cells.cell_model import CellDesign, Coefficients
from spide_scverse._data.checks.arguments import checked_resources
from spide_scverse._data.reading import read_fitted
from spide_scverse._fit import cell_fit, driver, plan
from spide_scverse._fit.context import Shared
from spide_scverse._fit.leakage import CountSource
from spide_scverse._fit.stream import Request
from spide_scverse._model.settings import Resources
from spide_scverse._run import device


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(processes=True, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def several_blocks(monkeypatch):
    monkeypatch.setattr(plan, "PILOT_GENES", 16)


@pytest.mark.parametrize("opened", [ad.experimental.read_elem_lazy, ad.io.sparse_dataset])
def test_workers_read_their_own_counts_from_zarr(adata, opened, client, several_blocks, tmp_path, monkeypatch):
    adata.write_zarr(tmp_path / "cohort.zarr")
    lazy = ad.AnnData(
        opened(zarr.open(tmp_path / "cohort.zarr", mode="r")["X"]), adata.obs, adata.var, obsm=dict(adata.obsm)
    )
    expected = analyse(adata)
    monkeypatch.setattr(CountSource, "read", lambda *_: pytest.fail("the blocks were read here, not on a worker"))
    assert_same_results(analyse(lazy, client=client, block_size=8), expected)


def test_gradients_and_ligands_on_workers(adata, client, several_blocks):
    added = {"gradients": "area", "ligands": dict.fromkeys(adata.var_names[:5], "type_0")}
    assert_same_results(analyse(adata.copy(), added, client=client, block_size=8), analyse(adata, added), 0.01)


def test_a_worker_that_dies_changes_nothing(adata, client, several_blocks, tmp_path):
    marker = tmp_path / "died"

    class DiesOnce(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "memory" and str(key).startswith("_work") and not marker.exists():
                marker.touch()
                os._exit(1)

    client.register_plugin(DiesOnce())
    found = analyse(adata.copy(), client=client, block_size=8)
    assert marker.exists()
    assert_same_results(found, analyse(adata))


def test_gene_sets_and_nulls_run_on_a_cluster(adata, client, monkeypatch):
    monkeypatch.setattr("spide_scverse.tl._fit.ROOM_FOR_ERRORS", 0)
    clean = analyse(adata)
    tables = []
    for where in (client, None):
        adata = clean.copy()
        spide.tl.gene_sets(adata, net={"a": adata.var_names[:12]}, client=where, progress=False)
        spide.tl.calibrate(adata, n=1, rng=0, client=where, progress=False)
        tables.append(
            [*spide.get.results(adata, test="gene_sets")["stat"], *spide.get.calibration(adata)["null_lambda"]]
        )
    assert tables[0] == pytest.approx(tables[1], abs=1e-3)


def test_blocks_shrink_when_the_device_runs_out_of_memory(adata, clean, monkeypatch):
    sizes = []

    def solve(same_genes, *arguments):
        sizes.append(same_genes[0].n_genes)
        if same_genes[0].n_genes > 12:
            raise torch.OutOfMemoryError
        return solver.solve_bandwidths(same_genes, *arguments)

    monkeypatch.setattr(cell_fit, "solve_bandwidths", solve)
    assert_same_results(analyse(adata), clean)
    assert set(sizes) == {40, 20, 10}


def test_the_users_reduced_precision_is_set_aside_and_restored(adata, monkeypatch):
    seen = set()

    def solve(*arguments, **keywords):
        seen.add(torch.backends.cuda.matmul.fp32_precision)
        return solver.solve_bandwidths(*arguments, **keywords)

    monkeypatch.setattr(cell_fit, "solve_bandwidths", solve)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    analyse(adata)
    after, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "none"
    assert seen == {"ieee"} and after == "tf32"


def stream_of(adata, **resources):
    return resume(read_fitted(adata, "spide", None, 1), Resources(**resources))


def test_progress_counts_every_block(clean):
    stream = stream_of(clean)
    small, large = Request(0, np.arange(2), lambda *_: None), Request(0, np.arange(2, 12), lambda *_: None)
    with tqdm(file=io.StringIO()) as bar:
        stream.map([small, large], bar)
    assert bar.n == 12 * len(stream.plan.index[0].cells.rows)


def first_block(adata):
    stream = stream_of(adata)
    return stream.map([Request(0, stream.plan.index[0].pilot, lambda *block: block)])[0][0]


def test_passes_over_the_cells_never_wait_for_the_device(clean, monkeypatch):
    """Tensors on the meta device hold no values, so any read by the host fails."""
    monkeypatch.setitem(slabs.RUN_ELEMENTS, "meta", 2**14)
    context, genes = first_block(clean)
    cells, meta = context.cells, torch.device("meta")
    design = CellDesign.of(cells.columns(0), cells.stratum, cells.unit, meta)
    block = Block.of(design, genes.counts, genes.leaked)
    at = Coefficients(*(torch.zeros(shape, dtype=torch.float64, device=meta) for shape in [(8, 40), (4, 40), 40]))
    assert len(block.runs) > 1 and sums.accumulate([block], at)[0].products.shape == (40, 4, 4)
    tiles = evidence.Tiles.of(cells.tiles(0), cells.stratum, design)
    own = evidence.OwnShare.of(genes.totals, genes.leaked_totals, meta)
    assert evidence.unit_evidence(block, tiles, at, 3, own).information.shape == (40, 8, 3, 3)


METHODS = [{}, {"method": "mixed", "random": "slope"}, {"method": "two_stage"}, {"method": "two_stage", "stage1": "nb"}]


@pytest.fixture(params=["exact", "screened"])
def either_way(request, monkeypatch):
    monkeypatch.setattr("spide_scverse._fit.context.MIN_WORK_TO_SCREEN", np.inf if request.param == "exact" else 0)


@pytest.mark.parametrize("method", METHODS)
def test_a_block_makes_every_tensor_on_its_own_device(adata, method, either_way):
    context, genes = first_block(analyse(adata, **method))
    with torch.device("meta"):
        shared = Shared(pilot=np.arange(genes.counts.shape[1]))
        estimates = driver.estimate_genes(context, genes, shared).slopes
    assert estimates.converged.all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("method", METHODS)
def test_cuda_agrees_with_the_cpu(method, either_way):
    adata = simulate(n_genes=300, leakage=0.1)
    assert_same_results(analyse(adata.copy(), device="cuda", **method), analyse(adata, device="cpu", **method), 0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_on_gradients_and_ligands(adata, either_way):
    added = {"gradients": "area", "ligands": dict.fromkeys(adata.var_names[:5], "type_0")}
    assert_same_results(analyse(adata.copy(), added, device="cuda"), analyse(adata, added, device="cpu"), 0.02)


def test_importing_loads_neither_torch_nor_matplotlib():
    script = "import sys, spide_scverse; print({'torch', 'matplotlib', 'sklearn', 'spatialdata'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_reduced_precision_is_set_aside_on_workers(clean, client):
    def swap(precision):
        matmul = import_module("torch.backends.cuda").matmul
        before, matmul.fp32_precision = matmul.fp32_precision, precision or matmul.fp32_precision
        return before

    client.run(swap, "tf32")
    seen = list(stream_of(clean, client=client).map([Request(0, np.arange(2), lambda *_: swap(None))]))
    assert seen == [["ieee"]] and set(client.run(swap, "none").values()) == {"tf32"}


def test_a_torch_device(adata, clean):
    assert_same_results(analyse(adata, device=torch.device("cpu")), clean)


@pytest.mark.parametrize(
    ("built", "capability", "expected"),
    [
        (["sm_80", "sm_90a"], (8, 6), "cuda:3"),
        (["sm_75", "sm_80", "compute_90"], (6, 1), "cpu"),
        (["sm_80", "sm_90"], (12, 0), "cpu"),
        (["sm_90", "compute_90"], (12, 0), "cuda:3"),
    ],
)
def test_auto_takes_the_current_gpu_if_torch_was_built_for_it(built, capability, expected, monkeypatch):
    answers = {"is_available": True, "current_device": 3, "get_arch_list": built, "get_device_capability": capability}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert checked_resources("auto", 1, False).device == expected


def test_one_thread_loads_the_linear_algebra_before_any_works(clean, monkeypatch):
    events = []

    def load(_):
        events.append("loading")
        time.sleep(0.05)
        events.append("loaded")

    monkeypatch.setattr(torch, "ones", lambda *_, device: device)
    monkeypatch.setattr(torch.linalg, "inv_ex", load)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(
                lambda _: device.shrinking_blocks(lambda _: events.append("work"), 8, torch.device("cuda:7")), range(2)
            )
        )
    assert events == ["loading", "loaded", "work", "work"]


def test_one_job_opens_no_larger_pool(clean, monkeypatch):
    sizes, start = [], ThreadPoolExecutor.__init__
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(
        ThreadPoolExecutor, "__init__", lambda pool, n, **more: sizes.append(n) or start(pool, n, **more)
    )
    spide.tl.calibrate(clean.copy(), n=1, n_jobs=1, progress=False)
    spide.tl.composition(clean.copy(), sample_key="patient", n_jobs=1, progress=False)
    assert set(sizes) == {1}


# Last, since the cluster is still at its other blocks when the error arrives.
def test_a_worker_that_cannot_see_the_store_is_noticed(adata, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adata.write_zarr("cohort.zarr")
    counts = ad.io.sparse_dataset(zarr.open("cohort.zarr", mode="r")["X"])
    with pytest.raises(ValueError, match="absolute path"):
        analyse(ad.AnnData(counts, adata.obs, adata.var, obsm=dict(adata.obsm)), client=client)
