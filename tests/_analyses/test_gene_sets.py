import gzip

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import analyse, simulate
from scipy import sparse

import spide_scverse as spide
from spide_scverse._data.nets import read_gene_sets
from spide_scverse._stats.competitive import compare_sets
from spide_scverse._stats.packed_errors import MAX_CLUSTERS, pack_errors, unpack_errors
from spide_scverse.tl import _fit as tl_fit

WEAK = [f"gene_{number}" for number in range(30)]
SETS = {"T cell activation": ["CD3E", "CD8A", "GZMB"], "NK/γδ": ["GZMB", "NKG7"]}
PANEL = ["CD3E", "CD8A", "GZMB", "NKG7", "C3"]


def gene_sets(adata, net, **arguments):
    spide.tl.gene_sets(adata, net=net, progress=False, **arguments)
    return spide.get.results(adata, test="gene_sets")


@pytest.fixture(scope="module")
def weak():
    planted = pd.DataFrame({"gene": WEAK, "index_type": "type_0", "niche_type": "type_1"})
    return analyse(simulate(n_samples=12, n_genes=200, triplets=planted, effect=0.09, spatial_field=0.2, one_sided=0))


def test_effects_too_weak_to_call_singly_are_found_together(weak):
    assert len(spide.get.results(weak, fdr=0.05)) <= 2
    calls = gene_sets(weak.copy(), {"weak": WEAK, "idle": weak.var_names[100:130]}, test="condition").query(
        "qvalue < 0.05"
    )
    assert calls[["gene_set", "index_type", "niche_type"]].iloc[0].tolist() == ["weak", "type_0", "type_1"]
    assert calls["ci_low"].iloc[0] > 0 and "idle" not in set(calls["gene_set"])


def test_correlated_genes_are_not_taken_for_independent():
    """Each set is ten copies of one gene's counts, thinned."""
    adata, rng = simulate(n_samples=12, n_genes=30, n_pooled=0, n_condition=0, mean_count=8), np.random.default_rng(0)
    copies = type(adata)(rng.binomial(adata.X.toarray().repeat(10, 1), 0.5), adata.obs, obsm=dict(adata.obsm))
    rows = gene_sets(analyse(copies), dict(enumerate(copies.var_names.to_numpy().reshape(30, 10))))
    assert set(rows["test"]) == {"pooled", "condition", "celltype"}
    assert 0.02 < (rows["pvalue"] < 0.05).mean() < 0.08


def test_a_flat_response_of_a_set_is_found(weak):
    adata = weak.copy()
    counts, control = adata.X.toarray(), (adata.obs["condition"] == "control").to_numpy()
    counts[control, 100:130] = np.random.default_rng(0).binomial(counts[control, 100:130], 0.75)
    adata.X = counts
    rows = gene_sets(analyse(adata), {"flat": adata.var_names[100:130]}).query("qvalue < 0.01")
    assert set(rows["test"]) == {"celltype"} and len(rows) == 3 and (rows["estimate"] > 0).all()


def test_markers_of_the_niche_are_left_out():
    adata = analyse(simulate(n_genes=200, leakage=0.2, n_pooled=0, n_condition=0))
    markers = spide.get.results(adata, test="pooled").query(
        "index_type == 'type_0' and niche_type == 'type_1' and marker_ratio > 3"
    )
    assert len(markers) >= 5 and (markers["estimate_uncorrected"] > 0).all()
    rows = gene_sets(adata, {"markers": markers["gene"], "others": WEAK}, test="pooled")
    assert rows.query("gene_set == 'markers' and index_type == 'type_0' and niche_type == 'type_1'").empty
    listed = spide.get.excluded(adata, test="gene_sets").set_index(["name", "index_type", "niche_type", "contrast"])
    assert "the genes that leakage could move" in listed.loc[("markers", "type_0", "type_1", "pooled"), "reason"]
    assert len(listed) + len(rows) == 2 * 6


@pytest.mark.parametrize("method", ["moderated", "mixed", "two_stage"])
def test_gene_order_is_free_and_untested_sets_are_listed(adata, method):
    net = {"some": adata.var_names[:12], "tiny": ["gene_1", "XIST"]}
    expected = gene_sets(analyse(adata, method=method), net)
    assert spide.get.excluded(adata, test="gene_sets")["name"].tolist() == ["tiny"]
    pd.testing.assert_frame_equal(gene_sets(adata[:, ::-1].copy(), net), expected, rtol=0.01)


def test_a_fit_too_large_to_keep_the_errors_gives_the_same_sets(adata, monkeypatch):
    net = {"some": adata.var_names[:12], "others": adata.var_names[20:30]}
    expected = gene_sets(analyse(adata), net)
    monkeypatch.setattr(tl_fit, "ROOM_FOR_ERRORS", 0)
    assert analyse(adata).uns["spide"]["fit"]["genes"]["errors"].size == 0
    pd.testing.assert_frame_equal(gene_sets(adata[:, ::-1].copy(), net), expected, rtol=0.01)


@pytest.mark.parametrize("n_patients", [7, 32, 150])
def test_packed_errors_keep_each_variance(n_patients):
    errors = np.random.default_rng(0).normal(size=(2000, n_patients)) * np.geomspace(1e-4, 1e3, 2000)[:, None]
    errors -= errors.mean(1, keepdims=True)
    kept = unpack_errors(pack_errors(torch.tensor(errors), 1 + min(n_patients, MAX_CLUSTERS)))
    ratio = (kept**2).sum(1) / (errors**2).sum(1)
    assert ratio.mean() == pytest.approx(1, abs=0.02)
    assert ratio.std() < (0.005 if n_patients <= MAX_CLUSTERS else 0.3)


def test_comparison_matches_a_loop():
    rng = np.random.default_rng(0)
    member, usable = rng.random((4, 50)) < 0.2, rng.random(50) < 0.8
    z, errors, df = rng.normal(0, 3, 50), rng.normal(size=(50, 7)), rng.uniform(3, 6, 50)
    for row, found in zip(member, compare_sets(sparse.csr_array(1.0 * member), usable, z, errors, df).T, strict=True):
        inside, outside = sides = row & usable, ~row & usable
        sandwich = sum((errors[inside, p].mean() - errors[outside, p].mean()) ** 2 for p in range(7))
        excess = sum(side.sum() * (z[side].var() - errors[side].var(0).sum()) for side in sides) / (usable.sum() - 2)
        spread = max(excess, 0) * sum(1 / side.sum() for side in sides)
        set_df = (sandwich + spread) ** 2 / (sandwich**2 / df[inside].mean() + spread**2 / (inside.sum() - 1))
        np.testing.assert_allclose(
            found, [z[inside].mean() - z[outside].mean(), sandwich + spread, set_df, inside.sum()]
        )


def test_one_strong_gene_does_not_carry_a_set():
    adata = analyse(simulate(n_samples=20, n_genes=60, n_pooled=1, n_condition=0, effect=1))
    gene = adata.uns["truth"]["gene"].iloc[0]
    assert spide.get.results(adata, test="pooled")["qvalue"].iloc[0] < 1e-10
    assert gene_sets(adata, {"one": [gene, *adata.var_names.drop(gene)[:14]]}, test="pooled")["pvalue"].min() > 0.01


@pytest.mark.parametrize(
    "text",
    [
        "T cell activation\thttp://x\tCD3E\tCD8A\tGZMB\nNK/γδ\tna\tGZMB\tNKG7",
        "\ufeffT cell activation\t\tCD3E\tCD8A \tGZMB\tCD3E\t\t\r\n\r\nNK/γδ\ta b\tGZMB\tNKG7\t\r\n\t\t\r\n",
        '"T cell activation"\t"a, b"\tCD3E\tCD8A\tGZMB\rNK/γδ\t\tGZMB\tNKG7\tABSENT\r',
    ],
)
def test_gmt_files_as_people_have_them(text, tmp_path):
    (tmp_path / "sets.gmt").write_bytes(text.encode())
    names, members = read_gene_sets(tmp_path / "sets.gmt", PANEL)
    assert names == list(SETS) and members.toarray().tolist() == [[1, 1, 1, 0, 0], [0, 0, 1, 1, 0]]


def test_a_table_equals_a_dict():
    table = pd.Series(SETS).explode().rename_axis("source").reset_index(name="target").assign(weight=1.5)
    assert (read_gene_sets(table, PANEL)[1] != read_gene_sets(dict(sorted(SETS.items())), PANEL)[1]).nnz == 0
    with pytest.raises(ValueError, match="negative weights"):
        read_gene_sets(table.assign(weight=-1), PANEL)


@pytest.mark.parametrize("genes", [["Cd3e", "Cd8a", "Gzmb", "C3"], ["ENSG01", "ENSG02"]])
def test_other_spellings_are_shown(genes):
    with pytest.raises(ValueError, match=f"'{genes[0]}'.*'CD3E'"):
        read_gene_sets({"set": genes}, PANEL)


TABLE = [("source", "target", "weight"), *((name, gene, "1.0") for name, genes in SETS.items() for gene in genes)]
FILES = {
    "no_descriptions.gmt": "T cell activation\tCD3E\tCD8A\tGZMB\nNK/γδ\tGZMB\tNKG7",
    "sets.gmt.gz": "T cell activation\tna\tCD3E\tCD8A\tGZMB\nNK/γδ\tna\tGZMB\tNKG7",
    "sets.gmx": "T cell activation\tNK/γδ\nna\tna\nCD3E\tGZMB\nCD8A\tNKG7\nGZMB\n",
    "net.tsv": "\n".join(map("\t".join, TABLE)),
    "net.csv": "\n".join(map(",".join, TABLE)),
}


@pytest.mark.parametrize("name", FILES)
def test_other_files(name, tmp_path):
    (tmp_path / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(FILES[name].encode()))
    names, members = read_gene_sets(tmp_path / name, PANEL)
    assert {name: np.array(PANEL)[row > 0].tolist() for name, row in zip(names, members.toarray(), strict=True)} == SETS


def test_a_description_that_repeats_a_regulator_is_no_member(tmp_path):
    (tmp_path / "targets.gmt").write_text("C3\tC3\tCD3E\tCD8A")
    assert read_gene_sets(tmp_path / "targets.gmt", PANEL)[1].toarray().tolist() == [[1, 1, 0, 0, 0]]


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "sets.gmt").write_text(FILES["sets.gmt.gz"], "utf-16")
    with pytest.raises(ValueError, match=r"sets\.gmt is not UTF-8.*Save it as UTF-8"):
        read_gene_sets(tmp_path / "sets.gmt", PANEL)
