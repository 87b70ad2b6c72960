"""Test sets of genes, from each patient's part in the error of each estimate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from spide_scverse._analyses.resumed import resume
from spide_scverse._arrays import Array, labelled, members
from spide_scverse._fit.driver import fit_cohort
from spide_scverse._model import Estimates, Exclusion, Fit, Fitted, Options, Resources, Status
from spide_scverse._results.columns import ALPHA, inference_columns
from spide_scverse._results.leak_doubt import systematic_correction, unseen_leakage
from spide_scverse._results.left_out import left_out
from spide_scverse._results.one_bandwidth import tested_index_types
from spide_scverse._results.spill import spill_in_responses, spill_in_slopes
from spide_scverse._stats.combining import cauchy, student_errors, student_pvalue
from spide_scverse._stats.competitive import compare_sets
from spide_scverse._stats.fdr import benjamini_hochberg
from spide_scverse._stats.packed_errors import unpack_errors

type Rows = dict[str, Array]
SET_TESTS = ["pooled", "condition", "celltype"]


@dataclass(frozen=True)
class GeneSets:
    names: list[str]
    members: sparse.csr_array  # (sets, genes)
    min_genes: int


def with_errors(fitted: Fitted, resources: Resources) -> Fit:
    """For a fit that did not keep the patients' errors: the same with those of a refit."""
    fit, again = fitted.fit, fit_cohort(replace(resume(fitted, resources), room_for_errors=np.inf))
    row = np.lexsort((fitted.columns, fit.genes.index)).argsort()
    genes = replace(fit.genes, errors=again.genes.errors[row])
    return replace(fit, genes=genes, celltype_errors=again.celltype_errors[row])


def gene_set_table(fit: Fit, options: Options, sets: GeneSets, tests: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row per test, contrast, set, index type and niche; and the table of those that have none."""
    index_types = np.flatnonzero(tested_index_types(fit, options)).tolist()
    parts = list(_niche_tests(fit, sets, index_types, np.flatnonzero(fit.contrasts["test"].isin(tests)).tolist()))
    if "celltype" in tests:
        parts += _celltype_tests(fit, sets, index_types)
    table = {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}
    if len(table.get("pvalue", ())) == 0:
        raise ValueError(
            f"No set has {sets.min_genes} tested genes in any index type. Lower `min_genes`, or use larger sets."
        )
    order = table["pvalue"].argsort()
    table, qvalue = {name: values.take(order) for name, values in table.items()}, np.empty(len(order))
    for family in members(table["test"] * len(fit.contrasts) + table["contrast"]):
        qvalue[family] = benjamini_hochberg(table["pvalue"][family])
    names = {
        "gene_set": sets.names,
        "index_type": fit.index_names,
        "niche_type": fit.niche_names,
        "test": SET_TESTS,
        "contrast": fit.contrast_names,
    }
    errors = student_errors(table["variance"], table["df"], ALPHA / table["n_sigmas"])
    columns = {
        **{name: labelled(table[name], values) for name, values in names.items()},
        "sigma": table["sigma"],
        **inference_columns(table["estimate"], *errors, table["df"], table["pvalue"], qvalue),
        "n_genes": table["n_genes"].astype(int),
    }
    return pd.DataFrame(columns, copy=False), _untested(fit, sets, tests, index_types, table)


def _untested(fit: Fit, sets: GeneSets, tests: list[str], index_types: list[int], table: Rows) -> pd.DataFrame:
    """Each set at the widest scope that it is missing from: everywhere, an index type, or a niche and a contrast."""
    needs = f"it needs min_genes={sets.min_genes} that are tested, and as many outside it"
    n_genes, names = sets.members.sum(1).astype(int), np.array(sets.names, object)
    somewhere = np.isin(np.arange(len(names)), table["gene_set"])
    nowhere = [
        Exclusion("gene set", f"{n_genes[number]} of its genes are on the panel; {needs}", names[number])
        for number in np.flatnonzero(~somewhere & (n_genes < sets.min_genes))
    ]
    found = np.zeros((len(fit.index_names), len(fit.contrasts), len(fit.niche_names) + 1, len(names)), bool)
    found[*(table[name] for name in ("index_type", "contrast", "niche_type", "gene_set"))] = True
    wanted = np.zeros(found.shape[1:3], bool)
    wanted[:, :-1] = fit.contrasts["test"].isin(tests).to_numpy()[:, None] & fit.niche_reported
    wanted[1:, -1] = "celltype" in tests
    parts = []
    for index in index_types:
        n_fitted = sets.members[:, fit.genes.gene[fit.genes.index == index]].sum(1)
        too_few = (n_fitted < sets.min_genes) & (n_genes >= sets.min_genes)
        other_niches = np.append(~fit.own_niches[index], True)
        missing = ~found[index] & (wanted & other_niches)[..., None] & (n_fitted >= sets.min_genes)
        contrast, niche, number = np.nonzero(missing)
        rows = {
            "name": labelled(number, sets.names),
            "niche_type": labelled(np.where(niche == len(fit.niche_names), -1, niche), fit.niche_names),
            "contrast": fit.contrasts["contrast"].array[contrast],
        }
        reason = f"without the genes that leakage could move, {needs}"
        both = pd.DataFrame({"name": names[too_few], "reason": f"too few of its genes are detected; {needs}"})
        parts += [
            part.assign(kind="gene set", index_type=fit.index_names[index])
            for part in (both, pd.DataFrame(rows).assign(reason=reason))
        ]
    return left_out(nowhere, *parts)


def _niche_tests(fit: Fit, sets: GeneSets, index_types: list[int], contrasts: list[int]) -> Iterator[Rows]:
    rows, z, sd = members(fit.genes.index), {}, {}
    for contrast in contrasts:
        tested = np.stack([fit.status(contrast, bandwidth) == Status.TESTED for bandwidth in range(len(fit.sigmas))], 1)
        spilled = np.stack([spill_in_slopes(fit, contrast, bandwidth) for bandwidth in range(len(fit.sigmas))], 1)
        unseen = unseen_leakage(fit, contrast)[:, None, None] + np.sqrt(spilled)
        z[contrast], sd[contrast] = _standardised(fit.genes.at(slice(None), contrast), tested, unseen)
    for index in index_types:
        in_type, niches = sets.members[:, fit.genes.gene[rows[index]]], fit.niche_reported & ~fit.own_niches[index]
        for contrast, niche in product(contrasts, np.flatnonzero(niches)):
            at = rows[index], slice(None if fit.niches[niche].has_bandwidth else 1), niche
            errors = unpack_errors(fit.genes.errors[:, contrast][at]) / sd[contrast][at][..., None]
            found = _compare(in_type, z[contrast][at], errors, fit.genes.df[:, contrast][at], sets.min_genes)
            sigma = fit.shown_sigma(found["sigma"], niche)
            codes: dict[str, Any] = {
                "index_type": index,
                "niche_type": niche,
                "test": min(contrast, 1),
                "contrast": contrast,
            }
            yield _with(found, **codes, sigma=sigma)


def _celltype_tests(fit: Fit, sets: GeneSets, index_types: list[int]) -> Iterator[Rows]:
    found, rows = fit.celltype, members(fit.genes.index)
    z, sd = _standardised(found, np.isfinite(found.estimate), np.sqrt(spill_in_responses(fit)))
    errors = unpack_errors(fit.celltype_errors) / sd[..., None]
    for index, number in product(index_types, range(z.shape[1])):
        at = rows[index], slice(number, number + 1)
        table = _compare(sets.members[:, fit.genes.gene[rows[index]]], z[at], errors[at], found.df[at], sets.min_genes)
        yield _with(table, index_type=index, niche_type=-1, test=2, contrast=1 + number, sigma=np.nan)


def _standardised(found: Estimates, tested: Array, unseen: Array | float = 0) -> tuple[Array, Array]:
    """Each estimate over its model error, and that error.

    NaN where leakage could move it by an error, since a set's genes would share what the correction gets wrong.
    """
    sd = np.sqrt(np.where(tested, found.model_variance, np.nan))
    return np.where(np.maximum(abs(systematic_correction(found)), unseen) < sd, found.estimate / sd, np.nan), sd


def _compare(sets: sparse.csr_array, z: Array, errors: Array, df: Array, min_genes: int) -> Rows:
    """Combined over the bandwidths, which are the second axis. `sigma` is the position of the best."""
    found = [
        compare_sets(sets, np.isfinite(z[:, b]), z[:, b], errors[:, b], df[:, b].clip(max=errors.shape[-1] - 1))
        for b in range(z.shape[1])
    ]
    estimate, variance, df, n_genes = np.stack(found, -1)
    pvalues = student_pvalue(estimate, np.where(n_genes >= min_genes, variance, np.nan), df)
    tested = np.flatnonzero(np.isfinite(pvalues).any(1))
    best = tested, np.nan_to_num(pvalues[tested], nan=2).argmin(1)
    columns = {"estimate": estimate[best], "variance": variance[best], "df": df[best], "n_genes": n_genes[best]}
    combined = {"pvalue": cauchy(pvalues[tested]), "n_sigmas": np.isfinite(pvalues[tested]).sum(1)}
    return {"gene_set": tested, "sigma": best[1], **columns, **combined}


def _with(rows: Rows, **columns: Array | float) -> Rows:
    return rows | {name: np.broadcast_to(values, len(rows["pvalue"])) for name, values in columns.items()}
