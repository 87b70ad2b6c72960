"""What other platforms measure of simulated tissue: spots that mix cells, and intensities."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree
from scipy.special import softmax

from spide_scverse._arrays import Array
from spide_scverse.datasets._tissue import smooth_fields

PITCH_UM, CELLS_PER_SPOT = 100, 10
SHOWN_SHARE = 0.25
DECONVOLVED_GENES, DECONVOLUTION_STEPS = 500, 40
BACKGROUND, PIXEL_NOISE = 0.2, 0.1


@dataclass(frozen=True)
class Spots:
    """A section of spots. A part is the cells of one type in one spot."""

    xy: Array
    n_cells: Array  # (spots, types)

    @property
    def spot(self) -> Array:
        return np.nonzero(self.n_cells)[0]

    @property
    def parts(self) -> tuple[Array, Array]:
        return self.xy[self.spot], np.nonzero(self.n_cells)[1]

    @property
    def proportions(self) -> Array:
        return self.n_cells / self.n_cells.sum(1, keepdims=True)

    def add_up(self, rng: np.random.Generator, mean: Array, dispersion: Array, swapped: Array) -> Array:
        """The spots' means from those of a cell in each part, with each type's `swapped` share spread around."""
        spot, types = np.nonzero(self.n_cells)
        gather = sparse.csr_array((np.ones(len(spot)), (spot, np.arange(len(spot)))))
        mean = mean * rng.gamma(self.n_cells[spot, types, None] / dispersion, dispersion)
        if not swapped.any():
            return np.asarray(gather @ mean)
        tree, share = KDTree(self.xy), swapped[types].clip(max=1)
        spread = sparse.csr_array(tree.sparse_distance_matrix(tree, 3 * PITCH_UM, output_type="coo_matrix"))
        spread.data = np.exp(-0.5 * (spread.data / PITCH_UM) ** 2)
        return np.asarray(gather * (1 - share) @ mean + spread / spread.sum(0) @ (gather * share @ mean))


def draw_spots(rng: np.random.Generator, n_spots: int, abundance: Array) -> Spots:
    """A hexagonal grid over patchy types, given their log abundances."""
    n_spots = max(round(n_spots * rng.uniform(0.6, 1.4)), 10)
    row, column = np.divmod(np.arange(n_spots), int(np.ceil(np.sqrt(n_spots))))
    xy = PITCH_UM * np.column_stack([column + row % 2 / 2, row * np.sqrt(3) / 2])
    preference = abundance + sum(0.9 * smooth_fields(rng, xy, len(abundance), scale) for scale in (150, 500))
    return Spots(xy, rng.multinomial(1 + rng.poisson(CELLS_PER_SPOT - 1, n_spots), softmax(preference, 1)))


def shown_in_spots(base: Array, abundance: Array, responds: Array) -> Array:
    """Log means (types, genes), raised where a gene responds in a type that would hold too little of it to show."""
    held = np.exp(base + abundance[:, None])
    odds = held / (held.sum(0) - held)
    return base + responds * np.log(SHOWN_SHARE / (1 - SHOWN_SHARE) / odds).clip(0)


def deconvolve(counts: sparse.csr_matrix, reference: Array) -> Array:
    """Each type's share of a spot's cells, by Poisson maximum likelihood from their mean counts (types, genes)."""
    observed, reference = counts[:, :DECONVOLVED_GENES].toarray(), reference[:, :DECONVOLVED_GENES]
    cells = np.ones((len(observed), len(reference)))
    for _ in range(DECONVOLUTION_STEPS):
        cells = (cells * ((observed / (cells @ reference)) @ reference.T) / reference.sum(1)).clip(1e-9)
    return cells / cells.sum(1, keepdims=True)


def intensities(rng: np.random.Generator, mean: Array, gains: Array) -> Array:
    """Ions or photons over a background, averaged over an outline, in a unit of each channel's own."""
    events = rng.poisson(mean + BACKGROUND)
    return (events * gains * rng.lognormal(0, PIXEL_NOISE, mean.shape)).astype(np.float32)
