"""`tl.proximity`: rejection under nulls in which abundance differs, and planted and real differences.

    python benchmarks/proximity.py [--runs N] [--data FOLDER] [PART ...]

The folder holds geom_codex_crc.h5ad and mibi_breast_20patients.h5ad. All four default bandwidths are combined.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

import spide_scverse as spide
from spide_scverse._analyses.pair_ratios import Ratios
from spide_scverse._analyses.pair_tests import pair_tables
from spide_scverse._arrays import permute_within
from spide_scverse._data.stored.current import current_niches
from spide_scverse._data.typed_cells import asked_pairs, checked_design, read_typed_cells
from spide_scverse._model import Resources, Settings, counted_types

COHORT = {"n_samples": 16, "n_cells": 500, "n_types": 7, "n_genes": 1, "n_pooled": 0, "n_condition": 0}


def analyse(adata, sample_key="patient", **niches):
    spide.tl.niches(adata, library_key="section", **niches or {"cluster_key": "cell_type"})
    spide.tl.proximity(adata, sample_key=sample_key, condition="condition", progress=False)
    return spide.get.results(adata, test="proximity")


def report(name, runs, pooled=False):
    runs = [run[(run["contrast"] == "pooled") == pooled] for run in runs]
    rates, pvalues = pd.Series([(run["pvalue"] < 0.05).mean() for run in runs]), pd.concat(runs)["pvalue"]
    print(
        f"{name}, {'pooled' if pooled else 'condition'}: p < 0.05 in {rates.mean():.4f} ± {rates.sem():.4f}, "
        f"p < 0.001 in {(pvalues < 0.001).mean():.5f}; {sum((run['qvalue'] <= 0.05).any() for run in runs)} of "
        f"{len(runs)} runs made a call"
    )


def shuffled(adata, rng):
    """With the labels, or the spots' weights, permuted within each section."""
    donor = permute_within(rng, adata.obs["section"].cat.codes.to_numpy())
    adata.obsm["spatial"] = adata.obsm["spatial"][donor]
    return adata


def cells(args):
    """The condition moves each type's log abundance with an SD of 0.6, so about twofold."""
    cohorts = [spide.datasets.simulate(**COHORT, composition=0.6, rng=seed) for seed in range(args.runs)]
    report("patchy types", [analyse(adata.copy()) for adata in cohorts])
    runs = [analyse(shuffled(adata, np.random.default_rng(seed))) for seed, adata in enumerate(cohorts)]
    report("random labels", runs)
    report("random labels", runs, pooled=True)


def spots(args):
    arguments = COHORT | {"n_cells": 200, "n_genes": 60, "composition": 0.6, "spots": True}
    cohorts = [spide.datasets.simulate(**arguments, rng=seed) for seed in range(args.runs)]
    niches = {"proportions_key": "proportions", "sigma": (100, 200)}
    report("patchy spots", [analyse(adata.copy(), **niches) for adata in cohorts])
    runs = [analyse(shuffled(adata, np.random.default_rng(seed)), **niches) for seed, adata in enumerate(cohorts)]
    report("random spots", runs)
    report("random spots", runs, pooled=True)


def planted(args):
    """In the treated, 3 in 10 cells of type_2 move to about 10 µm from a cell of type_1."""
    found = []
    for seed in range(args.runs // 4):
        adata, rng = spide.datasets.simulate(**COHORT | {"n_cells": 1000}, rng=seed), np.random.default_rng(seed)
        xy, types = adata.obsm["spatial"], adata.obs["cell_type"].to_numpy()
        for rows in adata.obs.groupby("section").indices.values():
            moved, targets = (
                rows[(types[rows] == "type_2") & (rng.random(len(rows)) < 0.3)],
                rows[types[rows] == "type_1"],
            )
            if adata.obs["condition"].iloc[rows[0]] == "treated":
                xy[moved] = xy[rng.choice(targets, len(moved))] + rng.normal(0, 8, (len(moved), 2))
        calls = analyse(adata).query("contrast != 'pooled' and qvalue <= 0.05")
        is_planted = calls["index_type"].isin(["type_1", "type_2"]) & calls["niche_type"].isin(["type_1", "type_2"])
        found.append(((calls["estimate"][is_planted] > 0).any(), (~is_planted).sum() / 2))
    n_found, n_others = np.sum(found, 0)
    print(f"planted attraction: found in {n_found:.0f} of {len(found)} cohorts, with {n_others:.0f} other pairs called")


def shuffled_arms(adata, n_runs, thinned=None):
    """The ratios are blind to the arms, so they are computed once. One arm may lose two thirds of a type's cells."""
    rng, n = np.random.default_rng(0), adata.obs["sample_id"].nunique()
    if thinned:
        copy = adata[(adata.obs["cell_type"] != thinned) | (rng.random(adata.n_obs) < 1 / 3)].copy()
        for name in ("sample_id", "section"):
            copy.obs[name] = copy.obs[name].cat.rename_categories("thinned {}".format)
        adata = ad.concat([adata, copy], index_unique="-")
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section")
    info, position = current_niches(adata, "spide")
    adata.obs["arm"] = pd.factorize(adata.obs["sample_id"])[0] % 2
    settings = Settings("sample_id", info.sigmas, "arm")
    design = checked_design(adata, info, position, settings)
    study, counted = design.study, counted_types(info.niches, info.types)
    ratios = Ratios.of(
        read_typed_cells(adata, info, position, design), counted, len(study.units), settings, Resources()
    )
    for _ in range(n_runs):
        arm = rng.permutation(n) % 2 == 1
        units = np.arange(n) + n * arm * bool(thinned)
        contrast = replace(study.contrasts[0], design=1.0 * arm[:, None], reference=~arm, other=arm)
        drawn = replace(study, units=study.units[:n], patient=np.arange(n), covariates=np.empty((n, 0)))
        own = Ratios(*(values[..., units] for values in vars(ratios).values()))
        pairs = asked_pairs(info.types, info.niches, settings)
        yield pair_tables(own, pairs, replace(drawn, contrasts=(contrast,)), info.sigmas, 4)[0]


def codex(args):
    adata = ad.read_h5ad(args.data / "geom_codex_crc.h5ad")
    report("CODEX, shuffled arms", list(shuffled_arms(adata, 3 * args.runs)))
    report("CODEX, tumour thinned in one arm", list(shuffled_arms(adata, 3 * args.runs, "tumor_cells")))


def mibi(args):
    adata = ad.read_h5ad(args.data / "mibi_breast_20patients.h5ad")
    report("MIBI, shuffled arms", list(shuffled_arms(adata, 3 * args.runs)))
    own = adata.obs["cell_type"].astype(str)
    adata.obs["lineage"] = own.where(own.isin(["Tumor", "Endothelial", "Mesenchyme", "Unidentified"]), "Immune")
    for labels in ("cell_type", "lineage"):
        found = analyse(adata, "sample_id", cluster_key=labels).query("contrast != 'pooled' and index_type == 'Tumor'")
        print(found[["niche_type", "contrast", "sigma", "estimate", "log2fc", "pvalue", "qvalue"]].to_string())
    runs = [analyse(shuffled(adata, np.random.default_rng(seed)), "sample_id") for seed in range(args.runs // 5)]
    report("MIBI, shuffled labels", runs, pooled=True)


PARTS = {part.__name__: part for part in (cells, spots, planted, codex, mibi)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    for name in args.parts or list(PARTS)[: None if args.data else 3]:
        PARTS[name](args)


if __name__ == "__main__":
    main()
