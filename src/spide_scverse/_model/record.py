"""The record of a fit: a few numbers per triplet, contrast and bandwidth, from which every table follows.

Slopes are per within-section SD of the niche. Contrast 0 is the pooled test.
"""

from dataclasses import dataclass, fields
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, membership, shares
from spide_scverse._model.method_rules import METHODS, Method
from spide_scverse._model.niche import Niche, counted_types, names_of

# An error of 10 on the log scale says nothing.
MAX_MODEL_VARIANCE = 100
# Rates are not known well enough to tell so few own counts from none.
MAX_LEAKED_SHARE = 0.75
# A type that is all but absent can be given any level.
MAX_RELATIVE_LEVEL = 20


class Status(IntEnum):
    """Whether a triplet is tested at a bandwidth and, if not, the first reason."""

    TESTED = 0
    OWN_NICHE = 1
    MOSTLY_LEAKED = 2
    NOT_CONVERGED = 3
    CONSTANT_NICHE = 4
    EMPTY_ARM = 5
    NOT_ESTIMABLE = 6
    FEW_DF = 7


class Triplet(NamedTuple):
    """Where one estimate lies in the record."""

    row: int
    niche: int
    contrast: int
    bandwidth: int


@dataclass(frozen=True)
class Estimates:
    """Arrays of one shape, with NaN for what cannot be estimated."""

    estimate: Array
    model_variance: Array
    variance: Array  # the method's own, before any moderation
    df: Array
    correction: Array  # what leaked counts would add to the estimate, which is for the cells' own
    correction_variance: Array

    def at(self, *where: Any) -> Estimates:
        return Estimates(**{field.name: getattr(self, field.name)[where] for field in fields(Estimates)})

    def picked(self, *where: Array | int) -> Estimates:
        """As `at`, but several times as quick, for positions along every axis."""
        flat = np.ravel_multi_index(where, self.estimate.shape)
        return Estimates(**{field.name: getattr(self, field.name).take(flat) for field in fields(Estimates)})


@dataclass(frozen=True)
class Leakage:
    """A cell receives its neighbours' counts at their types' rates, times the factors of its own type and unit."""

    by_source: Array  # (2, types): to touching cells, and further
    by_type: Array  # (types,)
    by_unit: Array  # (units,)
    from_each: Array  # (types, types): the mean cell of each type gets so many cells' worth of each other type
    is_fitted: bool = True


@dataclass(frozen=True)
class Slopes(Estimates):
    """What the counts say of some genes. The estimates are (rows, contrasts, bandwidths, niches)."""

    reference_slope: Array  # (rows, contrasts - 1, bandwidths, niches)
    converged: Array  # (rows, bandwidths)
    dispersion: Array  # (rows, bandwidths)
    working_dispersion: Array  # (rows, bandwidths)
    tile_variance: Array  # (rows, bandwidths)
    errors: Array  # (rows, contrasts, bandwidths, niches, bytes): the patients' parts, packed; no bytes in a large fit


@dataclass(frozen=True)
class GeneFits(Slopes):
    """A row per fitted (index type, gene)."""

    index: Array  # (rows,): a position in `IndexFits`
    gene: Array  # (rows,)
    reported: Array  # (rows,): asked for, and not only fitted to stand for the panel
    background: Array  # (rows,): stands for the panel at large
    mean_count: Array  # (rows,)
    total: Array  # (rows,): the sum of the absolute values
    detected: Array  # (rows,): the share of index cells with a count
    leaked_share: Array  # (rows,): of the counts


@dataclass(frozen=True)
class IndexFits:
    """An entry per fitted index type."""

    cell_type: Array  # (index,)
    n_cells: Array  # (index, units): the cells fitted
    leaked_share: Array  # (index, units): of the fitted genes' counts
    niche_sd: Array  # (index, bandwidths, niches): 0 for a niche that does not vary
    niche_range: Array  # (index, bandwidths, niches): from the 10th to the 90th percentile, in SD
    niche_kurtosis: Array  # (index, bandwidths, niches)
    variances: Array  # (index, bandwidths, 1 + niches): between units, of the intercept and of each slope
    niche_shift: Array  # (index, contrasts, bandwidths, niches)
    n_samples: Array  # (index, contrasts, bandwidths, niches): patients in whom the niche varies
    n_reference: Array  # (index, contrasts, bandwidths, niches)
    n_other: Array  # (index, contrasts, bandwidths, niches)


@dataclass(frozen=True)
class Fit:
    method: str
    gene_names: list[str]
    is_gene: Array  # (genes,): False for control probes and other features
    type_names: list[str]
    niches: list[Niche]
    sigmas: Array  # (bandwidths,)
    niche_reported: Array  # (niches,)
    units: pd.DataFrame  # `sample`, `condition`, `group`
    contrasts: pd.DataFrame  # `test`, `contrast`, `scale`, `paired`, `has_arms`
    arms: Array  # (contrasts, 2, units): the units in the reference arm and in the other
    type_cells: Array  # (types, units): cells with counts, fitted or not
    gene_totals: Array  # (types, genes)
    type_totals: Array  # (types,): over the whole panel, of which the genes may be a part
    measured: Array  # (units, genes): whether all of a unit's sections have the gene on their panel
    genes: GeneFits
    index: IndexFits
    celltype: Estimates  # (rows, contrasts - 1): the flat responses
    celltype_errors: Array  # (rows, contrasts - 1, bytes)
    overall: Estimates  # (genes, contrasts - 1)
    centring: Array  # the numbers of genes between which centring fades in
    centre: Array  # (index, contrasts, bandwidths, niches): the typical gene's estimate, which has been taken off
    leakage: Leakage
    adjust: bool = True  # whether ligands and gradients had the cell types' niches held fixed
    has_spots: bool = False  # then `n_cells` and `type_cells` sum the types' weights
    units_of_genes: Array | None = None  # (genes,): the user's value for one count, where they are not counts

    @property
    def shown_mean(self) -> Array:
        """Each row's mean count, or its mean value in the user's units."""
        genes = self.genes
        return genes.mean_count if self.units_of_genes is None else genes.mean_count * self.units_of_genes[genes.gene]

    @cached_property
    def relative_levels(self) -> Array:
        """How many times over each type expresses each row's gene (rows, types), beside the row's index type."""
        levels = (self.gene_totals / self.type_totals.clip(1e-9)[:, None]).T[self.genes.gene]
        own = np.take_along_axis(levels, self.index.cell_type[self.genes.index, None], 1)
        return (levels / own.clip(1e-12)).clip(max=MAX_RELATIVE_LEVEL)

    @cached_property
    def type_share(self) -> Array:
        """Each row's share of its gene's counts in all types."""
        return shares(self.gene_totals.T)[self.genes.gene, self.index.cell_type[self.genes.index]]

    @property
    def rules(self) -> Method:
        return METHODS[self.method]

    @property
    def niche_names(self) -> list[str]:
        return names_of(self.niches)

    @cached_property
    def own_niches(self) -> Array:
        """Whether each niche counts each index type (index, niches)."""
        return counted_types(self.niches, self.index_names)

    @cached_property
    def kinds(self) -> list[Array]:
        """A mask of the niches of each kind. Each kind has its own moderation and false discovery rate."""
        kinds = np.array([niche.kind for niche in self.niches])
        return [kinds == kind for kind in dict.fromkeys(kinds)]

    @cached_property
    def own_ligands(self) -> Array:
        """Whether each niche is made from each gene (genes, niches)."""
        names = pd.Index(self.gene_names)
        return np.column_stack([names.isin(niche.genes) for niche in self.niches])

    @property
    def has_bandwidth(self) -> Array:
        return np.array([niche.has_bandwidth for niche in self.niches])

    @property
    def contrast_names(self) -> list[str]:
        return self.contrasts["contrast"].tolist()

    @cached_property
    def index_reported(self) -> Array:
        """False for an index type that was fitted only as a ligand's sender."""
        return np.bincount(self.genes.index, self.genes.reported) > 0

    @property
    def n_contributing(self) -> Array:
        """The patients that each index type was fitted in."""
        return self.patients(self.index.n_cells > 0)

    def shown_sigma(self, bandwidth: Array, niche: Any) -> Array:
        """The bandwidth of each triplet in µm, or NaN where its niche has none."""
        return np.where(self.has_bandwidth[niche], self.sigmas[bandwidth], np.nan)

    @property
    def index_names(self) -> list[str]:
        return [self.type_names[k] for k in self.index.cell_type]

    def patients(self, units: Array) -> Array:
        """How many patients each row of a mask (rows, units) holds."""
        return (membership(self.units["sample"].cat.codes.to_numpy()) @ units.T > 0).sum(0)

    def asked(self, chosen: list[str] | None) -> Array:
        """A mask of the genes that `genes=` named, or of all."""
        return self.is_gene if chosen is None else np.isin(np.array(self.gene_names, object), chosen)

    def measured_patients(self, units: Array) -> Array:
        """For each row, how many fitted patients among some units (a mask) have the gene on their panel."""
        fitted, genes = (self.index.n_cells > 0) & units, self.genes
        n_patients, partial = self.patients(fitted)[genes.index], np.logical_not(self.measured.all(0))[genes.gene]
        n_patients[partial] = self.patients(fitted[genes.index[partial]] & self.measured.T[genes.gene[partial]])
        return n_patients.astype(np.int32)

    @property
    def is_mostly_leaked(self) -> Array:
        """Whether each row has too few counts of its own to be tested."""
        return self.genes.leaked_share > MAX_LEAKED_SHARE

    def status(self, contrast: int, bandwidth: int) -> Array:
        """The `Status` of each triplet (rows, niches)."""
        genes, index, at = self.genes, self.index, (slice(None), contrast, bandwidth)
        smaller_arm = np.minimum(index.n_reference[at], index.n_other[at])
        variance = genes.model_variance[at]
        reasons = {
            Status.OWN_NICHE: self.own_niches[genes.index] | self.own_ligands[genes.gene],
            Status.MOSTLY_LEAKED: self.is_mostly_leaked[:, None],
            Status.NOT_CONVERGED: ~genes.converged[:, bandwidth, None],
            Status.CONSTANT_NICHE: index.niche_sd[genes.index, bandwidth] == 0,
            Status.EMPTY_ARM: (smaller_arm[genes.index] < 2) & self.contrasts["has_arms"].iloc[contrast],
            Status.NOT_ESTIMABLE: ~((variance > 0) & (variance < MAX_MODEL_VARIANCE)),
            Status.FEW_DF: ~(genes.df[at] >= self.rules.min_df),
        }
        return np.select(list(reasons.values()), list(reasons), Status.TESTED).astype(np.int8)
