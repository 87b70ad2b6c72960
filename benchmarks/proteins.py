"""False calls and power on protein intensities and fractional counts.

    python benchmarks/proteins.py [--seeds N] [--splits N] [--data FOLDER] [PART ...]

With `--data`, the real-tissue parts read mibi_breast_20patients.h5ad from that folder.
"""

import argparse
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from calibration import BANDWIDTHS, by_test, calls
from scipy.stats import chi2
from truth import NUISANCE, analyse

import spide_scverse as spide

TRIPLET = ["gene", "index_type", "niche_type"]
LYMPHOCYTES = ["B", "CD3_T", "CD4_T", "CD8_T", "NK", "Treg"]
COMMON_TYPES = ["Tumor", "Macrophage", "CD8_T", "Mesenchyme", "Other_immune", "CD4_T"]
PANEL = {"n_genes": 40, "n_types": 6, "n_pooled": 20, "n_condition": 20, "effect": (0.15, 0.25, 0.35), **NUISANCE}
PROGRAMME = pd.DataFrame({"gene": [f"gene_{n}" for n in range(10)], "index_type": "type_0", "niche_type": "type_1"})


def mibi(args):
    adata = ad.read_h5ad(args.data / "mibi_breast_20patients.h5ad")
    adata.obs["patient"] = adata.obs["sample_id"]
    return adata


def split(adata, rng):
    patient = adata.obs["patient"].cat
    adata.obs["condition"] = np.array(["a", "b"])[rng.permutation(len(patient.categories)) % 2][patient.codes]
    return adata


def inflation(pvalues):
    return chi2.isf(np.median(pvalues), 1) / chi2.isf(0.5, 1)


def splits(args):
    """Each split of the patients is fitted afresh."""
    adata, rng = mibi(args), np.random.default_rng(0)
    tables = [spide.get.results(analyse(split(adata, rng), measure="intensity")) for _ in range(args.splits)]
    pvalues, by_run = pd.concat(tables)["pvalue"], [inflation(table["pvalue"]) for table in tables]
    yield {
        "runs with calls": f"{sum((table['qvalue'] <= 0.05).any() for table in tables)} of {len(tables)}",
        "λ": inflation(pvalues),
        "lowest λ": min(by_run),
        "highest λ": max(by_run),
        "p < 1e-3, over expected": (pvalues < 1e-3).mean() / 1e-3,
    }


def plant(adata, rng, n_effects=40):
    """Multiply one arm's real values by a slope on a niche, in proteins that a third of the type's cells have."""
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
    obs, niches = adata.obs, np.log1p(spide.get.niches(adata))
    detected = (adata.to_df() > 0).groupby(obs["cell_type"]).mean()
    candidates = [
        (gene, index, niche)
        for index in COMMON_TYPES
        for gene in adata.var_names[detected.loc[index] > 1 / 3]
        for niche in COMMON_TYPES
        if niche != index
    ]
    planted = [candidates[number] for number in rng.choice(len(candidates), n_effects, replace=False)]
    for gene, index, niche in planted:
        own = obs["cell_type"] == index
        z = niches[niche][own] - niches[niche][own].groupby(obs["section"]).transform("mean")
        slope = rng.choice([0.2, 0.3, 0.5]) * rng.choice([-1, 1]) * (obs["condition"][own] == "b")
        adata.X[own.to_numpy(), adata.var_names.get_loc(gene)] *= np.exp(slope * z / z.std()).to_numpy()
    return planted


def planted(args):
    found = []
    for rng in map(np.random.default_rng, range(args.seeds)):
        adata = split(mibi(args), rng)
        truth = plant(adata, rng)
        table = spide.get.results(analyse(adata, measure="intensity"))
        found.append(table.assign(truth=pd.MultiIndex.from_frame(table[TRIPLET]).isin(truth)))
    yield {"planted": len(truth) * args.seeds, **calls(pd.concat(found))}


def foreign(table):
    keratin = table["gene"].str.contains("Keratin") & table["index_type"].isin(LYMPHOCYTES)
    return table[keratin | (table["gene"].isin(["CD3", "CD20"]) & (table["index_type"] == "Tumor"))]


def spillover(args):
    """Calls that cannot be true: keratins in lymphocytes, and CD3 or CD20 in tumour cells."""
    adata = mibi(args)
    for sigma, leakage in [(30, False), (10, True), (30, True), (BANDWIDTHS, True)]:
        analyse(adata, sigma, measure="intensity", leakage=leakage)
        for test in ("pooled", "condition"):
            called = spide.get.results(adata, test=test, fdr=0.05)
            yield {
                "sigma": sigma,
                "leakage": leakage,
                "test": test,
                "calls": len(called),
                "foreign": len(foreign(called)),
            }


def rescaling(args):
    adata, rescaled = mibi(args), mibi(args)
    rescaled.X *= 10 ** np.random.default_rng(0).uniform(-4, 4, adata.n_vars).astype(np.float32)
    both = [analyse(one, measure="intensity") for one in (adata, rescaled)]
    for test in ("pooled", "condition"):
        before, after = (spide.get.results(one, test=test).set_index(TRIPLET)["pvalue"] for one in both)
        change = abs(after / before - 1)
        yield {
            "test": test,
            "tests": len(change),
            "median change in p, ppm": 1e6 * change.median(),
            "largest": 1e6 * change.max(),
        }


def simulated(args):
    cases = {
        "40 proteins": {},
        "40 proteins, 30% spillover": {"leakage": 0.3},
        "30 dim proteins": {"n_genes": 30, "mean_count": 1, "leakage": 0.15},
        "60 bright proteins": {"n_genes": 60, "mean_count": 200, "leakage": 0.15},
        "10 of 40 rise together": {"triplets": PROGRAMME, "effect": 0.4, "leakage": 0.1},
    }
    for name, arguments in cases.items():
        cohorts = (spide.datasets.simulate(measure="intensity", **PANEL | arguments, rng=n) for n in range(args.seeds))
        for test, rows in by_test(analyse(adata, measure="intensity") for adata in cohorts):
            yield {"case": name, "test": test, **calls(rows), "λ": inflation(rows.query("truth == 0")["pvalue"])}


def fluorescence(args):
    """No zeros: each channel lies on a noisy background of a third of its mean."""
    analysed = []
    for rng in map(np.random.default_rng, range(args.seeds)):
        adata = spide.datasets.simulate(measure="intensity", **PANEL, mean_count=200, leakage=0.15, rng=rng)
        adata.X = adata.X.toarray() + np.asarray(adata.X.mean(0)) / 3 * rng.gamma(25, 1 / 25, adata.shape)
        analysed.append(analyse(adata, measure="intensity"))
    for test, rows in by_test(analysed):
        yield {"test": test, **calls(rows), "λ": inflation(rows.query("truth == 0")["pvalue"])}


def other_tests(args):
    """On real values with nothing to find: random arms, and regions that are random halves of each section."""
    adata, rng, found = mibi(args), np.random.default_rng(0), {"composition": [], "regions": []}
    spide.tl.niches(adata, cluster_key="cell_type", library_key="section", sigma=30)
    section, common = adata.obs["section"].cat.codes, {"measure": "intensity", "progress": False}
    for _ in range(args.splits):
        spide.tl.composition(split(adata, rng), sample_key="patient", condition="condition", **common)
        found["composition"].append(spide.get.results(adata, test="composition").query("contrast != 'pooled'"))
        along = pd.Series((adata.obsm["spatial"] * rng.normal(size=(20, 2))[section]).sum(1), adata.obs_names)
        adata.obs["half"] = np.where(along > along.groupby(section).transform("median"), "a", "b")
        spide.tl.regions(adata, groupby="half", library_key="section", sample_key="patient", **common)
        found["regions"].append(spide.get.results(adata, test="regions"))
    for test, tables in found.items():
        with_calls = sum((table["qvalue"] <= 0.05).any() for table in tables)
        yield {
            "test": test,
            "runs with calls": f"{with_calls} of {len(tables)}",
            "λ": inflation(pd.concat(tables)["pvalue"]),
        }


def fractional(args):
    """Transcripts that are each assigned with some probability, over a haze of small ones from elsewhere."""

    def expected(adata):
        rng, counts = np.random.default_rng(0), adata.X.toarray()
        adata.X = rng.gamma(8 * counts, 0.1) + rng.gamma(0.3, 0.1 * counts.mean(0), counts.shape)
        return adata

    for measure, change in {"counts": lambda adata: adata, "intensity": expected}.items():
        cohorts = (spide.datasets.simulate(**PANEL | {"n_genes": 150}, rng=seed) for seed in range(args.seeds))
        for test, rows in by_test(analyse(change(adata), measure=measure) for adata in cohorts):
            yield {"measure": measure, "test": test, **calls(rows), "λ": inflation(rows.query("truth == 0")["pvalue"])}


SIMULATED, REAL = (simulated, fluorescence, fractional), (splits, planted, spillover, rescaling, other_tests)


def main():
    parts = {part.__name__: part for part in SIMULATED + REAL}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--splits", type=int, default=30)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "These sections touch|Separate islands|These patients have only")
    for part in [parts[name] for name in args.parts] or SIMULATED + (REAL if args.data else ()):
        print(part.__name__, pd.DataFrame(part(args)).round(3).to_string(index=False), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
