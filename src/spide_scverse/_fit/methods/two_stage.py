"""The two-stage method's first stage."""

import torch
from torch import Tensor

from spide_scverse._arrays import join
from spide_scverse._cells.block import Block
from spide_scverse._cells.evidence import Evidence, OwnShare
from spide_scverse._cells.solver import Solution
from spide_scverse._cells.units import UnitFit, linear_units, refit_units
from spide_scverse._fit.context import Context
from spide_scverse._fit.methods.estimator import Estimator, GeneFit, PatientEvidence

# A patient's own coefficients start within about 1 of the shared ones.
OWN_FIT_RIDGE = 1.0
# With less, a patient's slope has an error above 4 and is mostly the ridge.
MIN_PRECISION = 0.05


class TwoStage(Estimator):
    """Each unit's slopes from its own cells alone, with a precision for each."""

    def evidence(
        self, bandwidth: int, blocks: list[Block], solutions: list[Solution], own: OwnShare
    ) -> PatientEvidence:
        context = self.context
        if context.settings.is_linear:
            fits = [linear_units(block, _normalised(context, block)) for block in blocks]
        else:
            fits = [_own_fit(context, block, solution) for block, solution in zip(blocks, solutions, strict=True)]
        fit = join(fits, torch.cat)
        evidence = _one_at_a_time(fit.evidence(own), context.cells.n_niches)
        return self.between_patients(
            bandwidth, evidence, GeneFit(fit.converged, fit.dispersion, fit.working_dispersion)
        )


def _normalised(context: Context, block: Block) -> Tensor:
    """Log1p counts at the typical depth, unless the values are normalised already."""
    if context.is_normalised:
        return block.counts
    mean = context.cells.nuisance_mean[context.cells.unit, :1]
    log_size = block.design.slabs.lay_out(context.cells.nuisance[:, :1] + mean - mean.mean()).float()
    return (block.counts / log_size.exp()).add_(1).log_()


def _own_fit(context: Context, block: Block, solution: Solution) -> UnitFit:
    """A weak ridge keeps a unit's fit finite. Its evidence is a full step from there, without the ridge."""
    start = UnitFit.from_shared(block, solution.coefficients)
    ridge = OWN_FIT_RIDGE * torch.eye(start.coefficients.shape[-1], device=context.device)

    def target(fit: UnitFit, genes: Tensor) -> Tensor:
        pulled = fit.weighted_slopes + OWN_FIT_RIDGE * start.coefficients[genes]
        return torch.linalg.solve_ex(fit.information + ridge, pulled[..., None])[0][..., 0]

    return refit_units(block, start, target, context.settings.max_iter, context.settings.tol * len(context.cells.units))


def _one_at_a_time(joint: Evidence, n_niches: int) -> Evidence:
    """Each niche's precision once all the other columns are absorbed, as a diagonal."""
    ridge = 1e-3 + 1e-6 * joint.information.diagonal(0, -2, -1)
    inverse = torch.linalg.inv_ex(joint.information + ridge.diag_embed())[0]
    marginal = 1 / inverse.diagonal(0, -2, -1)
    slopes = ((inverse * values[:, :, None]).sum(-1) * marginal for values in (joint.weighted_slopes, joint.correction))
    precision, weighted, correction = (
        torch.where(marginal - ridge < MIN_PRECISION, 0, values)[..., -n_niches:]
        for values in (marginal - ridge, *slopes)
    )
    return Evidence(precision.diag_embed(), weighted, correction, joint.tile_variance)
