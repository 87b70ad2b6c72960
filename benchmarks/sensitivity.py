"""Which calls survive `tl.sensitivity`: planted artefacts, true effects, and the calls of real tissue.

    python benchmarks/sensitivity.py planted cost merfish --data FOLDER

With `--data`, the last part reads merfish_hypothalamus_2mice.h5ad from that folder.
"""

import argparse
import time
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.cluster.vq import kmeans2
from scipy.spatial import KDTree
from truth import NUISANCE, TRIPLET, analyse

import spide_scverse as spide

COHORT = {"n_samples": 12, "n_cells": 1500, "n_types": 4, "n_genes": 120, "effect": (0.2, 0.3, 0.5), **NUISANCE}
CASES = {
    "cells, 6 v 6": {"leakage": 0.05},
    "cells, 4 v 4": {"leakage": 0.05, "n_samples": 8},
    "cells, a tenth of labels wrong": {"leakage": 0.05, "wrong": 0.1},
    "cells, borders a tenth off": {"leakage": 0.05, "border": 0.6},
    "intensities": {"measure": "intensity", "n_genes": 60, "n_pooled": 8, "n_condition": 8},
    "spots": {"spots": True, "n_cells": 600, "mean_count": 2},
}
N_ARTEFACTS, LOWERED_TO = 6, 0.3
N_DOMAINS, DOMAIN_NEIGHBOURS = 8, 60


def around(adata, values, n):
    """The mean of some values over each cell's nearest cells in its section."""
    means = np.empty(values.shape)
    for rows in adata.obs.groupby("section").indices.values():
        xy = adata.obsm["spatial"][rows]
        means[rows] = values[rows][KDTree(xy).query(xy, n)[1]].mean(1)
    return means


def with_artefacts(adata, rng, wrong=0, border=0.5, n=N_ARTEFACTS):
    """Lower some genes in one subtype and some in one domain: in all patients, or in the treated alone.

    The subtype follows type_0's niche, and the domain is where type_1 is common. `var["artefact"]` names the column.
    The labels can be `wrong` in a share of the cells, or put the domain's `border` at another quantile.
    """
    obs, is_spots = adata.obs, "proportions" in adata.obsm
    rich = adata.obsm["true_proportions"]["type_1"] if is_spots else obs["cell_type"] == "type_1"
    density = pd.Series(around(adata, rich.to_numpy(float), 12 if is_spots else 150), obs.index)
    rank = density.groupby(obs["section"]).rank(pct=True)
    levels = {"domain": rank > 0.5}
    levels |= {} if is_spots else {"subtype": obs["subtype"] == "b"}
    free = iter(rng.permutation(np.flatnonzero(~adata.var_names.isin(adata.uns["truth"]["gene"]))))
    values, artefact = sparse.csr_array(adata.X).toarray(), np.full(adata.n_vars, "", object)
    for name, is_low in levels.items():
        for lowered in (is_low, is_low & (obs["condition"] == "treated")):
            genes = [next(free) for _ in range(n)]
            at, artefact[genes] = np.ix_(lowered, genes), name
            is_counts = np.issubdtype(values.dtype, np.integer)
            values[at] = rng.binomial(values[at], LOWERED_TO) if is_counts else values[at] * LOWERED_TO
        labelled = rank > border if name == "domain" else is_low
        obs[name] = np.where(labelled ^ (rng.random(len(obs)) < wrong), "low", "high")
    adata.X, adata.var["artefact"] = values, artefact
    return adata


def judged(adata):
    """Every check of every call, with what the call really is."""
    within = sorted(set(adata.var["artefact"]) - {""})
    spide.tl.sensitivity(adata, within=within, covariates="age", progress=False)
    table = pd.concat([spide.get.sensitivity(adata, test=test) for test in ("pooled", "condition")], ignore_index=True)
    is_true = pd.MultiIndex.from_frame(table[TRIPLET]).isin(pd.MultiIndex.from_frame(adata.uns["truth"][TRIPLET]))
    return table.assign(call=np.where(is_true, "true", adata.var["artefact"][table["gene"].astype(str)]))


def planted(args):
    for case, arguments in CASES.items():
        arguments, tables = dict(arguments), []
        errors = arguments.pop("wrong", 0), arguments.pop("border", 0.5)
        for seed in range(args.seeds):
            adata = spide.datasets.simulate(**COHORT | arguments, rng=seed)
            with_artefacts(adata, np.random.default_rng(seed), *errors)
            if arguments.get("spots"):
                spide.tl.niches(adata, proportions_key="proportions", library_key="section", sigma=150)
                spide.tl.fit(adata, sample_key="patient", condition="condition", progress=False)
                spide.tl.test(adata)
            else:
                analyse(adata, measure=arguments.get("measure", "counts"))
            tables.append(judged(adata).assign(seed=seed))
        table = pd.concat(tables).astype({"check": str})
        true = table[table["call"] == "true"]
        artefacts = table[table["check"] == "within " + table["call"]]
        for (call, check), rows in pd.concat([artefacts, true]).groupby(["call", "check"]):
            yield {"case": case, "call": call, "check": check, "n": len(rows), "survive": rows["survives"].mean()}
        survives = true.groupby(["seed", *TRIPLET])["survives"].all()
        yield {"case": case, "call": "true", "check": "all", "n": len(survives), "survive": survives.mean()}


def cost(args):
    """CPU seconds, on panels of two sizes with the same number of effects."""
    for n_genes in (500, 4000):
        adata = spide.datasets.simulate(**COHORT | {"n_genes": n_genes, "leakage": 0.05}, rng=0)
        start = time.process_time()
        analyse(adata)
        middle = time.process_time()
        spide.tl.sensitivity(adata, within="subtype", progress=False)
        yield {"genes": n_genes, "niches, fit and test": middle - start, "sensitivity": time.process_time() - middle}


def merfish_with_domains(folder):
    """Sections are the replicates. The domains are model-labelled: clusters of the surrounding cells' expression."""
    adata = ad.read_h5ad(folder / "merfish_hypothalamus_2mice.h5ad")
    counts = sparse.csr_array(adata.X).toarray()
    logs = np.log1p(100 * counts / counts.sum(1, keepdims=True).clip(1))
    smooth = around(adata, logs.astype(np.float32), DOMAIN_NEIGHBOURS)
    smooth -= pd.DataFrame(smooth).groupby(adata.obs["sample_id"].to_numpy()).transform("mean").to_numpy()
    adata.obs["domain"] = kmeans2(smooth / smooth.std(0), N_DOMAINS, 30, minit="++", rng=0)[1]
    # These know nothing of the genes.
    x, y = adata.obsm["spatial"].T
    adata.obs["square"] = pd.factorize(pd.MultiIndex.from_arrays([_from_edge(adata, z) // 300 for z in (x, y)]))[0]
    return analyse(adata, sample_key="section", condition=None)


def _from_edge(adata, position):
    return position - pd.Series(position).groupby(adata.obs["section"].to_numpy()).transform("min").to_numpy()


def merfish(args):
    if args.data:
        adata = merfish_with_domains(args.data)
        spide.tl.sensitivity(adata, within=["domain", "square"], progress=False)
        for check, rows in spide.get.sensitivity(adata).groupby("check"):
            for name, some in {"all": rows, "top 30": rows.head(30)}.items():
                yield {"check": check, "calls": name, "n": len(some), **some["outcome"].value_counts(sort=False)}


PARTS = {part.__name__: part for part in (planted, cost, merfish)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "These sections touch|Separate islands")
    for name in args.parts or PARTS:
        print(name, pd.DataFrame(PARTS[name](args)).round(3).to_string(index=False), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
