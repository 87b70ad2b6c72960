"""The fit, in the order of docs/method.md.

The leakage is fitted first, with the plan. A pilot of genes then sets what the genes of an index type share.
After it, the work on a block of genes depends on its arguments alone, so it can run anywhere.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spide_scverse._arrays import Array, chunks, each_field, join, middle
from spide_scverse._fit.cell_fit import patient_evidence
from spide_scverse._fit.centres import centred
from spide_scverse._fit.context import Context, Genes, Shared
from spide_scverse._fit.gather import BlockResult, assemble
from spide_scverse._fit.groups import niche_groups
from spide_scverse._fit.leakage import with_leakage
from spide_scverse._fit.methods import estimator_for
from spide_scverse._fit.methods.estimator import PatientEvidence
from spide_scverse._fit.plan import Plan, plan_new_fit
from spide_scverse._fit.promise import promising
from spide_scverse._fit.pseudobulk import Totals
from spide_scverse._fit.screening import REFIT_TOLERANCE, FirstLook, WithoutNiches, first_look
from spide_scverse._fit.spot_plan import pilot_for_parts, plan_spots
from spide_scverse._fit.stream import Request, Stream
from spide_scverse._model import Cohort, Estimates, Fit, Settings, Slopes
from spide_scverse._stats.across import Contrasts, across_patients, to_numpy
from spide_scverse._stats.least_squares import Weighted, mean_slopes
from spide_scverse._stats.packed_errors import pack_errors


def plan_fit(cohort: Cohort, settings: Settings, n_jobs: int) -> Plan:
    if cohort.weights is not None:
        return plan_spots(cohort, settings, n_jobs)
    return with_leakage(cohort, plan_new_fit(cohort, settings, n_jobs), settings, n_jobs)


def fit_cohort(stream: Stream) -> Fit:
    plan = stream.plan
    pilots = [_pilot(stream, number) for number in range(len(plan.index))]
    with stream.progress("fit", dict(enumerate(index.fitted for index in plan.index))) as bar:
        firsts = [first for (first,) in stream.map(pilots, bar)]
        others = []
        for number, (index, first) in enumerate(zip(plan.index, firsts, strict=True)):
            genes = np.setdiff1d(index.fitted, first.totals.genes)
            others.append(Request(number, genes, partial(estimate_genes, shared=first.shared)))
        results = [[first, *rest] for first, rest in zip(firsts, stream.map(others, bar), strict=True)]
    return centred(assemble(stream, results), stream.resources.n_jobs, stream.settings.leakage)


def estimate_genes(context: Context, genes: Genes, shared: Shared) -> BlockResult:
    """Every contrast at every bandwidth. Where `shared` has no variances yet, its pilot sets them."""
    groups, start = list(niche_groups(context)), WithoutNiches(context, genes)
    results = [_estimate_group(group.context, start, group.part_of(shared)) for group in groups]

    def side_by_side(values: Iterable[Array], axis: int = -1) -> Array:
        shown = [own.take(group.shown, axis - 1) for own, group in zip(values, groups, strict=True)]
        return np.concatenate(shown, axis)

    of_slopes, of_variances = [one.slopes for one in results], [one.shared.variances for one in results]
    names = *(field.name for field in fields(Estimates)), "reference_slope"
    slopes = replace(of_slopes[0], **{name: side_by_side(map(attrgetter(name), of_slopes)) for name in names})
    slopes = replace(slopes, errors=side_by_side((one.errors for one in of_slopes), -2))
    variances = side_by_side(np.array(own)[:, min(number, 1) :] for number, own in enumerate(of_variances))
    return replace(results[0], slopes=slopes, shared=replace(results[0].shared, variances=variances))


class Tested(NamedTuple):
    """At one bandwidth. The arrays are (genes, contrasts, tests, ...)."""

    evidence: PatientEvidence | FirstLook
    estimates: Estimates
    errors: Array
    reference_slopes: Array
    bars: Array | None = None


def _estimate_group(context: Context, start: WithoutNiches, shared: Shared) -> BlockResult:
    found = _screened(context, start, shared) if context.is_screened else _exact(context, start.genes, shared)
    n_tests, slopes, intercepts, variances, bars = context.n_tests, [], [], [], []
    for evidence, tested, errors, reference, bar in found:
        bars.append(bar)
        slopes.append(
            Slopes(
                **vars(each_field(tested, lambda values: values[..., -n_tests:].astype(np.float32))),
                reference_slope=reference[:, 1:],
                converged=evidence.fit.converged.cpu().numpy(),
                dispersion=to_numpy(evidence.fit.dispersion),
                working_dispersion=to_numpy(evidence.fit.working_dispersion),
                tile_variance=to_numpy(evidence.tile_variance),
                errors=errors[:, :, -n_tests:],
            )
        )
        intercepts.append(each_field(tested, lambda values: values[:, 1:, :-n_tests].astype(np.float32)))
        variance = evidence.variance.cpu().numpy()
        variances.append(
            np.append(variance[0] if len(variance) > n_tests else 0, variance[-n_tests :: context.n_parts])
        )
    learned = Shared(np.stack(variances), bars=np.array(bars) if context.is_screened else None)
    by_bandwidth = join(slopes, lambda arrays, _: np.stack(arrays, min(arrays[0].ndim, 2)))
    levels = None if context.weights is None else evidence.levels.cpu().numpy()  # type: ignore[union-attr]
    return BlockResult(Totals.of(context, start.genes), by_bandwidth, intercepts[middle(intercepts)], learned, levels)


def _exact(context: Context, genes: Genes, shared: Shared) -> Iterator[Tested]:
    estimator = estimator_for(context, shared)
    for evidence in patient_evidence(context, genes, shared):
        found = (estimator.test(evidence, design) for design in evidence.designs)
        slopes = [_reference_slopes(context, evidence.weighted, arm) for arm in context.reference_arms()]
        yield Tested(evidence, *_stacked(context, found), np.stack(slopes, 1))


def _screened(context: Context, start: WithoutNiches, shared: Shared) -> Iterator[Tested]:
    """From a first look, which the exact algebra replaces wherever it could lead to a call."""
    arms, genes = context.reference_arms(), start.genes
    for bandwidth, look in enumerate(first_look(context, start, shared)):
        found, slopes, unlike = zip(*map(look.classes.test, look.designs, arms, strict=True), strict=True)
        (tested, errors), reference = _stacked(context, found), to_numpy(torch.stack(slopes, 1))
        wanted, bars = promising(context, genes, tested, torch.stack(unlike, 1).cpu().numpy(), shared, bandwidth)
        if len(chosen := np.flatnonzero(wanted.any((1, 2)))):
            niches = np.flatnonzero(wanted.any((0, 1)))
            narrow, known = context.only(bandwidth, niches), Shared(np.append(0, look.variance.cpu()[niches])[None])
            narrow = replace(narrow, settings=replace(narrow.settings, tol=narrow.settings.tol * REFIT_TOLERANCE))
            (evidence,) = patient_evidence(narrow, genes[chosen], known, start.coefficients_of(chosen))
            converged = look.fit.converged.index_put((context.tensor(chosen),), evidence.fit.converged)
            look = replace(look, fit=look.fit._replace(converged=converged))
            for contrast in np.flatnonzero(wanted.any((0, 2))).tolist():
                rows = wanted[chosen, contrast].any(1)
                weighted, at = evidence.weighted[context.tensor(rows)], (chosen[rows, None], contrast, niches)
                exact = across_patients(weighted, evidence.designs[contrast])
                for name, values in vars(exact.estimates()).items():
                    getattr(tested, name)[at] = values
                errors[at] = pack_errors(exact.errors, context.error_bytes)
                reference[at] = _reference_slopes(narrow, weighted, arms[contrast])
        yield Tested(look, tested, errors, reference, bars)


def _stacked(context: Context, contrasts: Iterable[Contrasts]) -> tuple[Estimates, Array]:
    parts = [(one.estimates(), pack_errors(one.errors, context.error_bytes)) for one in contrasts]
    return join([found for found, _ in parts], np.stack, 1), np.stack([errors for _, errors in parts], 1)


def _reference_slopes(context: Context, weighted: Weighted, arm: Tensor) -> Array:
    if len(arm) == 0:
        return np.full((len(weighted.precision), context.n_tests), np.nan, np.float32)
    return to_numpy(mean_slopes(weighted[:, arm])[:, -context.n_tests :])


def _pilot(stream: Stream, number: int) -> Request[BlockResult]:
    """The pilot's block is filled up with other genes, since a wider block costs less per gene."""
    index, n_parts = stream.plan.index[number], stream.contexts[number].n_parts
    pilot = index.pilot if n_parts == 1 else pilot_for_parts(stream.cohort.genes, index, n_parts)
    size = chunks(len(index.fitted), stream.genes_per_task(number))[0].stop
    first = np.union1d(pilot, np.setdiff1d(index.reported, pilot)[: max(size - len(pilot), 0)])
    return Request(number, first, partial(estimate_genes, shared=Shared(pilot=first.searchsorted(pilot))), True)
