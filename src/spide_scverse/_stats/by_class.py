"""The regression across patients for classes of genes, at the cost of the niches squared for each gene.

The exact algebra is done for each class's model gene. Each gene's evidence is then put through that regression, after
dividing it by the gene's usual weight in such units, as in each arm. The errors are the gene's own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from spide_scverse._arrays import each_field, join
from spide_scverse._cells.screen import GeneClass
from spide_scverse._stats.across import Contrasts, Leverage
from spide_scverse._stats.components import FIRST_VARIANCE, SCORING_STEPS, after_step, rough_moments
from spide_scverse._stats.least_squares import LeastSquares, UnitDesign, Weighted, least_squares, per_patient, weigh

# Of a gene's mean weight. With less in an arm, the gene is too unlike its model.
MIN_USUAL_WEIGHT = 0.1
# A gene's own leverage is a guess, which must not make an error infinite.
MAX_LEVERAGE = 0.9
# With one, the errors are too large where units have about as many cells as there are niches.
GRADIENT_STEPS = 2
# A class costs much the same whatever its size, so the first scoring steps take only those that say most.
CLASSES_BY_STEP, USUAL_VARIANCE = (1, 2, None), 0.01


class Rough(NamedTuple):
    contrasts: Contrasts
    reference_slopes: Tensor  # (genes, niches)
    is_unlike: Tensor  # (genes,): its weights are so far from its model's that these cannot be trusted


@dataclass(frozen=True)
class Classes:
    """Each unit's evidence once slopes are allowed to vary between units, as `Weighted` is."""

    models: Weighted  # with a model gene for each class
    members: list[GeneClass]  # their `information` is the precision

    @classmethod
    def weighed(cls, classes: list[GeneClass], variance: Tensor) -> Self:
        """A gene takes its model's weights, times a number that makes them right on average over the niches."""
        information = torch.stack([one.information for one in classes])
        models = weigh(information, information[..., 0], variance)
        traces = models.precision.diagonal(0, -2, -1).sum(-1).clamp_min(1e-30)
        between = ((models.precision.square() @ variance).sum(-1) / traces).clamp(0, 1 - 1e-5).float()
        kept = (torch.ones_like(variance).diag() - models.precision * variance).float()
        members = []
        for one, precision, share, shrinkage in zip(classes, models.precision.float(), between, kept, strict=True):
            factor = 1 / (1 + (one.scale - 1) * share[:, None, None])
            responses = (shrinkage @ one.responses).mul_(factor)
            members.append(GeneClass(one.genes, precision, one.scale * factor, responses))
        return cls(models, members)

    def test(self, design: UnitDesign, reference: Tensor) -> Rough:
        """As `across_patients`, with the mean slopes of the `reference` units."""
        fit = least_squares(self.models, design)
        leverage, parts, means, unlike = Leverage.of(self.models.precision, fit), [], [], []
        estimable, rows = fit.estimable[:, design.tested], _Rows.of_each(self.models, fit)
        for number, (one, usual) in enumerate(zip(self.members, self._usual_weights(design), strict=True)):
            model = each_field(leverage, lambda values: values[number].float())  # noqa: B023
            weight, responses, parts_of = one.scale / usual, one.responses / usual, model.variance[..., None]
            # The share of a gene's own slope that this regression would return.
            returned = (model.variance.T @ weight[:, 0] / parts_of.sum(0)).nan_to_num(1).clamp_min(1e-6)
            coefficients, residual = rows[number].regress(weight, responses)
            estimate, correction = fit.root[number, design.tested].float() @ coefficients
            errors = per_patient(model.influence.mT @ residual, design.patient)

            own, of_model = (per_patient(v[None], design.patient)[0] for v in (parts_of * weight, parts_of))
            by_patient = per_patient((parts_of * (weight / usual))[None], design.patient)[0]
            per_part = ((1 - 1 / model.inflation[..., None]) / of_model).nan_to_num_(0, 0, 0)
            fitted_share = own.mul_(per_part).div_(returned).clamp_(0, MAX_LEVERAGE)
            errors *= fitted_share.neg_().add_(1).rsqrt_().div_(returned)
            df = model.df[:, None] * (_effective_number(by_patient) / _effective_number(of_model)).clamp_max(1.2)
            model_variance = by_patient.sum(0) / returned**2
            sandwich, of_correction = errors.square().sum(1)
            found = (values.T for values in (estimate, model_variance, sandwich, df, correction, of_correction))
            parts.append(Contrasts.where(estimable[number], tuple(found), errors[0].permute(2, 1, 0)))
            in_arm = one.scale[reference] * one.information[reference].diagonal(0, 1, 2)[..., None]
            means.append(((in_arm * (rows[number].whitened[reference] @ coefficients[0])).sum(0) / in_arm.sum(0)).T)
            unlike.append((usual < 1.01 * MIN_USUAL_WEIGHT * one.scale.mean(0) + 1e-19).any(0)[0])
        order = torch.cat([one.genes for one in self.members]).argsort()
        found_in_order = each_field(join(parts, torch.cat), lambda values: values[order])
        return Rough(found_in_order, torch.cat(means)[order], torch.cat(unlike)[order])

    def scoring_terms(self, design: UnitDesign, cap: float) -> tuple[Tensor, Tensor]:
        """The score and the curvature for the variance between units, as in `scoring_step`."""
        fit = least_squares(self.models, design)
        expected, size, curvature = rough_moments(self.models, fit)
        score, squares, rows = torch.zeros_like(size[0]), [], _Rows.of_each(self.models, fit)
        for number, (one, usual) in enumerate(zip(self.members, self._usual_weights(design), strict=True)):
            own, weight = one.information.diagonal(0, 1, 2)[..., None], one.scale / usual
            residual = rows[number].regress(weight, one.responses / usual)[1][0].mul_(usual)
            # A unit that weighs more than the others is fitted more closely.
            mean = one.scale * (own - (own - expected[number, ..., None].float()) * weight).clamp_min_(0)
            traces = own.sum(1, keepdim=True)
            squared = ((one.scale * traces).square().sum(0) / traces.square().sum().clamp_min(1e-30))[0]
            score += (residual.square_() - mean).sum(0).minimum(cap * size[number, :, None] * squared.sqrt()).sum(1)
            squares.append(squared.sum())
        return score, (curvature * torch.stack(squares)[:, None, None]).sum(0)

    def _usual_weights(self, design: UnitDesign) -> Iterator[Tensor]:
        """For each class, its genes' scales (units, 1, genes) as far as the design explains them."""
        columns = torch.nn.functional.pad(design.per_niche, (1, 0), value=1.0)
        weighted = columns * self.models.precision.diagonal(0, -2, -1).sum(-1, keepdim=True).clamp_min(0)
        solutions = (torch.linalg.pinv(weighted.mT @ columns, 1e-9, hermitian=True) @ weighted.mT).float()
        for one, solution in zip(self.members, solutions, strict=True):
            usual = (columns.float() @ (solution @ one.scale[:, 0]))[:, None]
            yield usual.maximum(one.scale / len(usual)).clamp_min_(MIN_USUAL_WEIGHT * one.scale.mean(0) + 1e-20)


def variance_by_class(classes: list[GeneClass], design: UnitDesign, pilot: Tensor) -> Tensor:
    """As `slope_variance`, from the `pilot` genes."""
    variance = design.per_niche.new_full(classes[0].information.shape[-1:], FIRST_VARIANCE)
    if len(pilot) == 0:
        return variance
    in_pilot = (torch.isin(one.genes, pilot).nonzero()[:, 0] for one in classes)
    classes = [one.slopes_of(kept) for one, kept in zip(classes, in_pilot, strict=True) if len(kept)]
    classes.sort(key=_says_of_variance, reverse=True)
    for n_classes, (_, cap) in zip(CLASSES_BY_STEP, SCORING_STEPS, strict=True):
        variance = after_step(variance, *Classes.weighed(classes[:n_classes], variance).scoring_terms(design, cap))
    return variance


def _says_of_variance(one: GeneClass) -> float:
    """Roughly its information on a variance of the usual size."""
    information = one.scale[:, 0] * one.information.diagonal(0, 1, 2).mean(1, keepdim=True)
    return float((information / (1 + USUAL_VARIANCE * information)).square().sum())


class _Rows(NamedTuple):
    """A model gene's regression, written out (units, niches, coefficients)."""

    whitened: Tensor
    loading: Tensor  # the precision times that

    @classmethod
    def of_each(cls, models: Weighted, fit: LeastSquares) -> list[Self]:
        whitened = fit.whitened()
        return list(map(cls, whitened.float(), (models.precision @ whitened).float(), strict=True))

    def regress(self, weight: Tensor, responses: Tensor) -> tuple[Tensor, Tensor]:
        """Conjugate gradients for the whitened coefficients (responses, coefficients, genes), and the residuals."""
        transposed, loading = (
            v.expand(len(responses), -1, -1) for v in (self.whitened.flatten(0, 1).T, self.loading.flatten(0, 1))
        )
        gradient = direction = transposed.bmm(responses.flatten(1, 2))
        found, size = torch.zeros_like(gradient), gradient.square().sum(1, keepdim=True)
        for steps_left in reversed(range(GRADIENT_STEPS)):
            change = loading.bmm(direction).view(responses.shape).mul_(weight)
            curved = transposed.bmm(change.flatten(1, 2))
            length = size / (direction * curved).sum(1, keepdim=True).clamp_min_(1e-30)
            found.addcmul_(length, direction)
            responses.addcmul_(change, length[:, None], value=-1)
            if steps_left:
                gradient, before = gradient.addcmul(length, curved, value=-1), size
                size = gradient.square().sum(1, keepdim=True)
                direction = gradient.addcmul(size / before.clamp_min(1e-30), direction)
        return found, responses


def _effective_number(parts: Tensor) -> Tensor:
    """How many equal parts would spread as these do along the first axis."""
    return parts.sum(0).square() / parts.square().sum(0).clamp_min(1e-37)
