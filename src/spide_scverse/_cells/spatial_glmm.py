"""A negative binomial model with a Gaussian field whose covariance is σ² exp(-d / κ), by penalised quasi-likelihood.

The field is constant on each of a few hundred knots, so the cost is linear in the cells. Variances take
average-information REML steps.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from spide_scverse._arrays import Array, group_means, per_group
from spide_scverse._cells.dispersion import MAX_DISPERSION, MIN_DISPERSION

# Steps in the log variances are noisy far from the optimum, so they are many and short.
MAX_STEPS = 60
TOLERANCE = 0.01
MAX_LOG_STEP = 1.0
# The distance between two cells of a knot, over their RMS distance from its centre.
KNOT_SPREAD = 1.1
VARIANCE_BOUNDS = (1e-5, 25)
DISPERSION_BOUNDS = (MIN_DISPERSION, MAX_DISPERSION)


@dataclass(frozen=True)
class Field:
    """What the genes share."""

    range_bounds: tuple[float, float]
    columns: Tensor  # (cells, columns), the tested one last
    offset: Tensor  # (cells,)
    knot: Tensor  # (cells,)
    distance: Tensor  # (knots, knots): 0 between sections
    same_section: Tensor  # (knots, knots)

    @classmethod
    def of(cls, columns: Array, offset: Array, xy: Array, section: Array, knot: Array) -> Self:
        centres, of_knot = group_means(knot, xy), per_group(knot, section)
        same = of_knot[:, None] == of_knot
        distance = cdist(centres, centres) * same
        spacing = np.median(np.where(distance > 0, distance, distance.max()).min(1))
        # A knot stands for the mean of the field over its cells, and those lie some way apart.
        distance = np.hypot(distance, KNOT_SPREAD * np.sqrt(((xy - centres[knot]) ** 2).sum(1).mean())) * same
        arrays = columns, offset, knot, distance, 1.0 * same
        return cls((spacing / 5, distance.max()), *map(torch.tensor, arrays))

    def knot_sums(self, values: Tensor) -> Tensor:
        """From (genes, cells, columns) to (genes, knots, columns)."""
        return values.new_zeros((len(values), len(self.distance), values.shape[-1])).index_add_(1, self.knot, values)


@dataclass(frozen=True)
class FieldFit:
    """Of the tested column; NaN for a gene that did not converge."""

    estimate: Tensor  # (genes,)
    variance: Tensor  # (genes,)
    df: Tensor  # (genes,)
    parameters: Tensor  # (genes, 3): σ², κ and the dispersion


def fit_field(field: Field, counts: Tensor) -> FieldFit:
    """Fit counts (genes, cells)."""
    low, high = torch.tensor([VARIANCE_BOUNDS, field.range_bounds, DISPERSION_BOUNDS], dtype=counts.dtype).log().T
    logs = (
        torch.tensor([0.2, high[1].exp() / 15, 0.3], dtype=counts.dtype).log().clamp(low, high).repeat(len(counts), 1)
    )
    totals = field.knot_sums(torch.stack([counts, field.offset.exp().expand_as(counts)], -1))
    rate = (totals[..., 0] + 1) / (totals[..., 1] + totals[..., 1].sum(1, True) / totals[..., 0].sum(1, True))
    linear, last_step, reach = rate.log()[:, field.knot], torch.zeros_like(logs), torch.ones_like(logs)
    found, active = counts.new_full((len(counts), 6), torch.nan), torch.arange(len(counts))
    for _ in range(MAX_STEPS):
        moved, change, score, information, tested = _linearised(field, counts, linear, logs.exp())
        free, step = torch.ones_like(logs, dtype=torch.bool), score
        for _ in range(2):
            free &= ~(((logs <= low) & (step < 0)) | ((logs >= high) & (step > 0)))
            information = information * (free[:, None] & free[..., None]) + 0.025 * torch.eye(3)
            step = torch.linalg.solve_ex(information, score * free)[0]
        done = (step * score).sum(1).abs() + change < TOLERANCE
        sensitivity = tested[:, 2:] * free / tested[:, 1:2]
        df = 2 / (sensitivity * torch.linalg.solve_ex(information, sensitivity)[0]).sum(1)
        found[active[done]] = torch.column_stack([tested[:, :2], df.clamp(1, counts.shape[1]), logs.exp()])[done]

        # A parameter that turns back has overshot, and takes shorter steps for a while.
        reach = torch.where(step * last_step < 0, reach / 2, (reach * 1.5).clamp_max(1))
        step = reach * step / (step.abs().amax(1, True) / MAX_LOG_STEP).clamp_min(1)
        kept = ~done & step.isfinite().all(1)
        if not kept.any():
            break
        state = counts, moved, (logs + step).clamp(low, high), step, reach, active
        counts, linear, logs, last_step, reach, active = (values[kept] for values in state)
    return FieldFit(found[:, 0], found[:, 1], found[:, 2], found[:, 3:])


def _linearised(field: Field, counts: Tensor, linear: Tensor, parameters: Tensor) -> tuple[Tensor, ...]:
    """The working linear model's predictor and its squared move, and the score and information of the log parameters.

    Last, the tested coefficient, its variance, and that variance's gradient (genes, 5).
    """
    field_variance, field_range, dispersion = parameters.T[..., None, None]
    mean = (linear + field.offset).exp()[..., None]
    weight = mean / (1 + dispersion * mean)
    knot_weight = field.knot_sums(weight)
    share = weight / knot_weight[:, field.knot]
    scaled = field.distance / field_range
    covariance = scaled.neg().exp_().mul_(field.same_section).mul_(field_variance)
    factor = torch.linalg.cholesky_ex(covariance + knot_weight[..., 0].reciprocal().diag_embed())[0]
    precision, by_range = torch.cholesky_inverse(factor).mT, scaled.mul_(covariance)

    def whiten(values: Tensor) -> Tensor:
        """Multiply by the inverse of the cells' covariance."""
        means = field.knot_sums(share * values)
        return weight * (values - means[:, field.knot]) + share * (precision @ means)[:, field.knot]

    whitened = whiten(field.columns)
    inverse = torch.linalg.inv_ex(field.columns.T @ whitened + 1e-3 * torch.eye(field.columns.shape[1]))[0]
    spread = whitened @ inverse

    def project(values: Tensor) -> Tensor:
        return whiten(values) - spread @ (whitened.mT @ values)

    response = linear[..., None] + counts[..., None] / mean - 1
    residual = project(response)
    step = (response - residual / weight)[..., 0] - linear
    knot_residual, knot_whitened, knot_spread = map(field.knot_sums, (residual, whitened, spread))

    pulls, traces, gradients = [], [], []
    for derivative in (covariance, by_range):
        products = derivative @ torch.cat([knot_residual, knot_spread], -1)
        pulls.append(products[:, field.knot, :1])
        traces.append((precision * derivative).sum((1, 2)) - (knot_whitened * products[..., 1:]).sum((1, 2)))
        gradients.append((knot_spread[..., -1] * products[..., -1]).sum(1))
    own = weight * (1 - share) + share.square() * precision.diagonal(0, 1, 2)[:, field.knot, None]
    pulls.append(dispersion * residual)
    traces.append(dispersion.flatten() * (own.sum((1, 2)) - (whitened * spread).sum((1, 2))))
    gradients.append(dispersion.flatten() * spread[..., -1].square().sum(1))

    pull = torch.cat(pulls, -1)
    score = ((pull * residual).sum(1) - torch.stack(traces, 1)) / 2
    tested = torch.stack([(spread[..., -1] * response[..., 0]).sum(1), inverse[:, -1, -1], *gradients], 1)
    change = (weight[..., 0] * step.square()).sum(1) / 10
    return linear + step.clamp(-MAX_LOG_STEP, MAX_LOG_STEP), change, score, pull.mT @ project(pull) / 2, tested
