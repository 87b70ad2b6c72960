"""The doubt that the correction for leakage leaves, and the columns that report it."""

from typing import Any

import numpy as np

from spide_scverse._arrays import Array, labelled
from spide_scverse._fit.panel import NO_CENTRING
from spide_scverse._model import Estimates, Fit, counted_types, of_kind
from spide_scverse._stats.combining import MEDIAN_CHI_SQUARED

# The SD between genes of what the correction should have been, as a share of it, is learned from the genes that it
# moves by so many errors. It starts from the first value, with the weight of so many genes, and stays above the second.
CLEARLY_MOVED = 3
USUAL_SCATTER, MIN_SCATTER, USUAL_GENES = 0.5, 0.15, 10
# The SD of the slopes, per SD of a niche, of a gene that could all have come from cells out of plane. It was chosen on
# simulated cohorts with a quarter of their cells removed, and on the markers of real tissue.
UNSEEN_SLOPE = 0.08
# The share of it that is left for a ligand once its sender's density is held fixed, chosen on such cohorts too.
UNSEEN_FOR_LIGANDS = 0.5
# A correction of this share of the uncorrected estimate is worth a reader's notice.
SUSPECT_SHARE = 0.5


def systematic_correction(found: Estimates) -> Array:
    """Less the part that is chance, which the sandwich has seen already."""
    correction = found.correction.astype(float)
    return correction * (1 - found.correction_variance / (correction**2 + 1e-30)).clip(0)


def doubted(found: Estimates, background: Array) -> tuple[Array, Array]:
    """The estimates to test, and the variance to add to theirs.

    A call must also hold without the correction, as far as that stands out from the estimate's own error.
    """
    estimate, correction = found.estimate.astype(float), systematic_correction(found)
    variance = np.maximum(found.model_variance, found.variance)
    moved = background & (correction**2 > CLEARLY_MOVED**2 * variance)
    added = (_scatter(estimate[moved], variance[moved], correction[moved]) * correction) ** 2
    without = estimate + correction * correction**2 / (correction**2 + variance)
    # That test has none of the added variance.
    without *= np.sign(estimate) * np.sqrt(1 + added / variance)
    return np.copysign(np.minimum(abs(estimate), without.clip(0)), estimate), added


def unseen_leakage(fit: Fit, contrast: int) -> Array:
    """The SD of each row's pooled slopes that cells out of plane could give. It cancels between conditions.

    Those cells cannot be corrected for. Were they to leak as much as the others, all from the type with most of the
    gene, they would make up some share of its counts, and the SD is in proportion to that.
    """
    shares = (fit.gene_totals / fit.type_totals.clip(1e-9)[:, None])[:, fit.genes.gene]
    own = shares[fit.index.cell_type[fit.genes.index], np.arange(shares.shape[1])]
    leaked = np.average(fit.index.leaked_share, weights=fit.index.n_cells * fit.index_reported[:, None]) * (
        contrast == 0
    )
    unseen = UNSEEN_SLOPE * np.minimum(leaked * (shares.max(0) / own.clip(1e-12) - 1), 1)
    if contrast or not _has_markers(fit):
        return unseen
    return np.sqrt(unseen**2 + _own_spillover(fit) ** 2 + _dilution(fit, own, leaked) ** 2)


def _has_markers(fit: Fit) -> bool:
    return fit.units_of_genes is not None and np.array_equal(fit.centring, NO_CENTRING)


def _dilution(fit: Fit, own: Array, leaked: float) -> Array:
    """A type's own marker is dimmer in an outline that has other types beside it, in place of its own."""
    index_type, totals = fit.index.cell_type[fit.genes.index], fit.gene_totals[:, fit.genes.gene]
    others = totals.sum(0) - totals[index_type, np.arange(len(own))]
    others /= (fit.type_totals.sum() - fit.type_totals[index_type]).clip(1e-9)
    return UNSEEN_SLOPE * (leaked * (own / others.clip(1e-12) - 1)).clip(0, 1)


def _own_spillover(fit: Fit) -> Array:
    """A protein spills as its place in the cell has it, so the panel's rates may be far from its own.

    The more of it leaked in, the more of its largest correction is in doubt. The rule was chosen on real tissue.
    """
    correction = systematic_correction(fit.genes.at(slice(None), 0))[..., of_kind(fit.niches, "type")]
    return fit.genes.leaked_share * np.nan_to_num(abs(correction)).max((1, 2))


def leak_columns(fit: Fit, found: Estimates, leaked_share: Array, scale: Array | float) -> dict[str, Array]:
    uncorrected = found.estimate + found.correction
    return {
        "estimate_uncorrected": uncorrected * (1 - leaked_share) / scale,
        "leaked_share": leaked_share if fit.leakage.is_fitted else leaked_share * np.nan,
        "leak_suspect": abs(systematic_correction(found)) > SUSPECT_SHARE * abs(uncorrected),
    }


def own_mean_counts(fit: Fit) -> Array:
    """Each type's counts per cell (types, genes), less those that leaked in."""
    mean = fit.gene_totals / fit.type_cells.sum(1).clip(1)[:, None]
    return (mean - fit.leakage.from_each @ mean).clip(0)


def source_columns(fit: Fit, row: Array, niche: Array) -> dict[str, Any]:
    """Each triplet's `marker_ratio`, and the type that gives most of its gene's leaked counts."""
    genes, counted = fit.genes, counted_types(fit.niches, fit.type_names).T
    index_type, totals = fit.index.cell_type[genes.index], fit.gene_totals[:, genes.gene]
    in_niche = counted @ totals / np.where(counted.any(1), counted @ fit.type_totals, np.nan).clip(1e-9)[:, None]
    in_index = fit.gene_totals[index_type, genes.gene] / fit.type_totals[index_type].clip(1e-9)
    given = fit.leakage.from_each[index_type] * totals.T / fit.type_cells.sum(1).clip(1)
    source = np.where(given.any(1), given.argmax(1), -1)
    return {"marker_ratio": in_niche[niche, row] / in_index[row], "leak_source": labelled(source[row], fit.type_names)}


def _scatter(estimate: Array, variance: Array, correction: Array) -> float:
    """That at which half of the estimates lie within their quartiles. A median is deaf to the few true effects."""
    needed = (estimate**2 / MEDIAN_CHI_SQUARED - variance) / correction**2
    learned = np.sqrt(max(np.median(needed), 0)) if len(needed) else 0
    return max(float(np.average([learned, USUAL_SCATTER], weights=[len(needed), USUAL_GENES])), MIN_SCATTER)
