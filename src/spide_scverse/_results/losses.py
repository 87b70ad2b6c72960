"""Say so, with the cause, when most of a table could not be tested: an empty table reads as no effect."""

from collections.abc import Iterator

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._model import Fit, Status
from spide_scverse._results.left_out import MOSTLY_LEAKED, REASONS

MIN_SHARE_TESTED = 0.5
ADVICE = "A missing row is not evidence of no effect; `get.excluded` lists them all."


def lost_triplets(fit: Fit, min_samples: int) -> Iterator[str]:
    reasons = {int(status): reason for status, reason in REASONS.items()} | {
        Status.NOT_CONVERGED: "the fit did not converge",
        Status.MOSTLY_LEAKED: MOSTLY_LEAKED,
    }
    enough = _enough_patients(fit, min_samples)[:, None]
    for contrast, name in enumerate(fit.contrasts["contrast"]):
        statuses = np.stack([fit.status(contrast, bandwidth) for bandwidth in range(len(fit.sigmas))])
        asked = fit.genes.reported[:, None] & fit.niche_reported & (statuses[0] != Status.OWN_NICHE)
        tested = (statuses == Status.TESTED).any(0) & enough
        if tested[asked].sum() < MIN_SHARE_TESTED * asked.sum():
            causes = np.bincount(np.where(enough, statuses.max(0), len(Status))[asked & ~tested])
            cause = reasons.get(
                int(causes.argmax()), f"fewer than min_samples={min_samples} patients have the index type"
            )
            yield (
                f"Only {tested[asked].sum():,} of {asked.sum():,} triplets were tested for {name!r}"
                f"{_arms(fit, contrast)}. The commonest cause: {cause.format(fit.rules.min_df)}. {ADVICE}"
            )


def lost_responses(fit: Fit, min_samples: int) -> Iterator[str]:
    asked = fit.genes.reported & ~fit.is_mostly_leaked & _enough_patients(fit, min_samples)
    for contrast, tested in enumerate(np.isfinite(fit.celltype.estimate[asked]).T, 1):
        if tested.sum() < MIN_SHARE_TESTED * len(tested):
            yield (
                f"Only {tested.sum():,} of {len(tested):,} rows of the celltype test were tested for "
                f"{fit.contrasts['contrast'].iloc[contrast]!r}{_arms(fit, contrast)}: too few patients carry the "
                f"estimate to leave {fit.rules.min_df} degrees of freedom. {ADVICE}"
            )


def _enough_patients(fit: Fit, min_samples: int) -> Array:
    return (fit.n_contributing >= min_samples)[fit.genes.index]


def _arms(fit: Fit, contrast: int) -> str:
    n_reference, n_other = fit.patients(fit.arms[contrast])
    return f", with {n_other} patients against {n_reference}" if n_other else ""
