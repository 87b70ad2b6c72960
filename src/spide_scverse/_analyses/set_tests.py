"""Test sets of genes. Each patient's part in each estimate is recomputed from the counts, an index type at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import sparse

from spide_scverse._analyses.resumed import resume
from spide_scverse._arrays import Array, join, labelled, members
from spide_scverse._fit.cell_fit import patient_evidence
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.flat import IndexResponses
from spide_scverse._fit.groups import niche_groups
from spide_scverse._fit.pseudobulk import Totals, pseudobulk
from spide_scverse._fit.screening import WithoutNiches, first_look
from spide_scverse._fit.stream import Request, Stream
from spide_scverse._model import Estimates, Exclusion, Fit, Fitted, Options, Resources, Status
from spide_scverse._results.columns import ALPHA, by_pvalue, inference_columns
from spide_scverse._results.leak_doubt import systematic_correction, unseen_leakage
from spide_scverse._results.left_out import left_out
from spide_scverse._results.one_bandwidth import tested_index_types
from spide_scverse._stats.across import across_patients, to_numpy
from spide_scverse._stats.combining import cauchy, student_errors, student_pvalue
from spide_scverse._stats.competitive import compare_sets
from spide_scverse._stats.fdr import benjamini_hochberg

SET_TESTS = ["pooled", "condition", "celltype"]
# Only the errors are recomputed, and the evidence takes a step of its own, so the fit need not go as far.
TOLERANCE = 300


@dataclass(frozen=True)
class GeneSets:
    names: list[str]
    members: sparse.csr_array  # (sets, genes)
    min_genes: int


def gene_set_table(
    fitted: Fitted, options: Options, sets: GeneSets, tests: list[str], resources: Resources
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row per test, contrast, set, index type and niche; and the table of those that have none."""
    fit, stream = fitted.fit, resume(replace(fitted, settings=replace(fitted.settings, tol=TOLERANCE)), resources)
    index_types = np.flatnonzero(tested_index_types(fit, options)).tolist()
    contrasts = np.flatnonzero(fit.contrasts["test"].isin(tests)).tolist()
    errors, totals = _recomputed(stream, fitted, index_types, contrasts)
    parts = list(_niche_tests(fit, sets, errors, contrasts))
    if "celltype" in tests:
        parts += _celltype_tests(stream, fitted, sets, totals)
    if not sum(map(len, parts)):
        raise ValueError(
            f"No set has {sets.min_genes} tested genes in any index type. Lower `min_genes`, or use larger sets."
        )
    table = pd.concat(parts, ignore_index=True)
    estimate, variance, df, pvalue = table[["estimate", "variance", "df", "pvalue"]].to_numpy(float).T
    error, half_width = student_errors(variance, df, ALPHA / table["n_sigmas"].to_numpy())
    qvalue = table.groupby(["test", "contrast"])["pvalue"].transform(lambda p: benjamini_hochberg(p.to_numpy()))
    names = {
        "gene_set": sets.names,
        "index_type": fit.index_names,
        "niche_type": fit.niche_names,
        "test": SET_TESTS,
        "contrast": fit.contrast_names,
    }
    shown = pd.DataFrame({name: labelled(table[name].to_numpy(), values) for name, values in names.items()}).assign(
        sigma=table["sigma"],
        **inference_columns(estimate, error, half_width, df, pvalue, qvalue.to_numpy()),
        n_genes=table["n_genes"].astype(int),
    )
    return by_pvalue([shown]), _untested(fit, sets, tests, index_types, table)


def _untested(fit: Fit, sets: GeneSets, tests: list[str], index_types: list[int], table: pd.DataFrame) -> pd.DataFrame:
    """Each set at the widest scope that it is missing from: everywhere, an index type, or a niche and a contrast."""
    needs = f"it needs min_genes={sets.min_genes} that are tested, and as many outside it"
    n_genes, names = sets.members.sum(1).astype(int), np.array(sets.names, object)
    somewhere = np.isin(np.arange(len(names)), table["gene_set"])
    nowhere = [
        Exclusion("gene set", f"{n_genes[number]} of its genes are on the panel; {needs}", names[number])
        for number in np.flatnonzero(~somewhere & (n_genes < sets.min_genes))
    ]
    found = np.zeros((len(fit.index_names), len(fit.contrasts), len(fit.niche_names) + 1, len(names)), bool)
    found[*(table[name].to_numpy() for name in ("index_type", "contrast", "niche_type", "gene_set"))] = True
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


def _recomputed(
    stream: Stream, fitted: Fitted, index_types: list[int], contrasts: list[int]
) -> tuple[dict[int, Array], dict[int, Totals]]:
    """For each index type, `_patient_errors` in the order of the fit's rows, and the totals in that of the panel."""
    rows, variances = members(fitted.fit.genes.index), fitted.fit.index.variances
    genes, errors, totals = {index: fitted.columns[rows[index]] for index in index_types}, {}, {}
    work = {index: partial(_patient_errors, Shared(variances[index]), contrasts) for index in genes}
    with stream.progress("gene sets", genes) as bar:
        found = stream.map([Request(index, np.sort(own), work[index]) for index, own in genes.items()], bar)
    for index, own in genes.items():
        of_errors, of_totals = zip(*found.pop(0), strict=True)
        errors[index], totals[index] = np.concatenate(of_errors)[own.argsort().argsort()], join(of_totals)
    return errors, totals


def _niche_tests(fit: Fit, sets: GeneSets, errors: dict[int, Array], contrasts: list[int]) -> Iterator[pd.DataFrame]:
    rows, z, sd = members(fit.genes.index), {}, {}
    for contrast in contrasts:
        tested = np.stack([fit.status(contrast, bandwidth) == Status.TESTED for bandwidth in range(len(fit.sigmas))], 1)
        unseen = unseen_leakage(fit, contrast)[:, None, None]
        z[contrast], sd[contrast] = _standardised(fit.genes.at(slice(None), contrast), tested, unseen)
    for index, of_type in errors.items():
        in_type, niches = sets.members[:, fit.genes.gene[rows[index]]], fit.niche_reported & ~fit.own_niches[index]
        for (number, contrast), niche in product(enumerate(contrasts), np.flatnonzero(niches)):
            at = rows[index], slice(None if fit.niches[niche].has_bandwidth else 1), niche
            scaled = of_type[:, number, at[1], niche] / sd[contrast][at][..., None]
            found = _compare(in_type, z[contrast][at], scaled, fit.genes.df[:, contrast][at], sets.min_genes)
            sigma = fit.shown_sigma(found["sigma"].to_numpy(), niche)
            codes = {"index_type": index, "niche_type": niche, "test": min(contrast, 1), "contrast": contrast}
            yield found.assign(**codes, sigma=sigma)


def _patient_errors(shared: Shared, contrasts: list[int], context: Context, genes: Genes) -> tuple[Array, Totals]:
    """Each patient's part in the error of some contrasts (genes, contrasts, bandwidths, niches, patients)."""
    if not contrasts:
        return np.empty(len(genes.positions)), Totals.of(context, genes)
    start = WithoutNiches(context, genes)
    errors = [
        _group_errors(group.part_of(shared), contrasts, group.context, start)[:, :, group.shown]
        for group in niche_groups(context)
    ]
    return np.concatenate(errors, 3), Totals.of(context, genes)


def _group_errors(shared: Shared, contrasts: list[int], context: Context, start: WithoutNiches) -> Array:
    if context.is_screened:
        arms, looks = context.reference_arms(), first_look(context, start, shared)
        found = ([look.classes.test(look.designs[n], arms[n]).contrasts for n in contrasts] for look in looks)
    else:
        evidence = patient_evidence(context, start.genes, shared)
        found = ([across_patients(one.weighted, one.designs[n]) for n in contrasts] for one in evidence)
    errors = [np.stack([to_numpy(one.errors[:, -context.cells.n_niches :]) for one in tests], 1) for tests in found]
    return np.stack(errors, 2)


def _celltype_tests(stream: Stream, fitted: Fitted, sets: GeneSets, sums: dict[int, Totals]) -> Iterator[pd.DataFrame]:
    fit, found, rows = fitted.fit, fitted.fit.celltype, members(fitted.fit.genes.index)
    z, sd = _standardised(found, np.isfinite(found.estimate))
    for index, totals in sums.items():
        own, context = rows[index], stream.contexts[index]
        expression = pseudobulk(context, totals, stream.plan.index[index].pilot)[0]
        errors = IndexResponses.of(context, totals.genes, expression).errors[fitted.columns[own].argsort().argsort()]
        errors = errors / sd[own, :, None]
        for number in range(z.shape[1]):
            at = own, slice(number, number + 1)
            table = _compare(
                sets.members[:, fit.genes.gene[own]], z[at], errors[:, at[1]], found.df[at], sets.min_genes
            )
            yield table.assign(index_type=index, niche_type=-1, test=2, contrast=1 + number, sigma=np.nan)


def _standardised(found: Estimates, tested: Array, unseen: Array | float = 0) -> tuple[Array, Array]:
    """Each estimate over its model error, and that error.

    NaN where leakage could move it by an error, since a set's genes would share what the correction gets wrong.
    """
    sd = np.sqrt(np.where(tested, found.model_variance, np.nan))
    return np.where(np.maximum(abs(systematic_correction(found)), unseen) < sd, found.estimate / sd, np.nan), sd


def _compare(sets: sparse.csr_array, z: Array, errors: Array, df: Array, min_genes: int) -> pd.DataFrame:
    """Combined over the bandwidths, which are the second axis. `sigma` is the position of the best."""
    found = [compare_sets(sets, np.isfinite(z[:, b]), z[:, b], errors[:, b], df[:, b]) for b in range(z.shape[1])]
    estimate, variance, df, n_genes = np.stack(found, -1)
    pvalues = student_pvalue(estimate, np.where(n_genes >= min_genes, variance, np.nan), df)
    tested = np.flatnonzero(np.isfinite(pvalues).any(1))
    best = tested, np.nan_to_num(pvalues[tested], nan=2).argmin(1)
    columns = {"estimate": estimate[best], "variance": variance[best], "df": df[best], "n_genes": n_genes[best]}
    combined = {"pvalue": cauchy(pvalues[tested]), "n_sigmas": np.isfinite(pvalues[tested]).sum(1)}
    return pd.DataFrame({"gene_set": tested, "sigma": best[1], **columns, **combined})
