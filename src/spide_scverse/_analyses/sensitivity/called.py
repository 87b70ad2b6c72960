"""Where the calls lie in the record, and the few rows that must be refitted to retest them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, members, middle
from spide_scverse._fit.centres import GENES_TO_UNMIX
from spide_scverse._fit.plan import drawn_by_name
from spide_scverse._model import Fit, of_kind

# The mode of so many genes adds 2% to an estimate's variance.
TYPICAL_GENES = 64


@dataclass(frozen=True)
class Calls:
    """Every field is (calls,)."""

    row: Array
    contrast: Array
    bandwidth: Array
    niche: Array

    @classmethod
    def of(cls, fit: Fit, table: pd.DataFrame) -> Self:
        """From rows of the triplet tables."""

        def among(column: str, names: list[str]) -> Array:
            return pd.Index(names).get_indexer(pd.Index(table[column].astype(str)))

        row = rows_of(fit, fit.index.cell_type[among("index_type", fit.index_names)], among("gene", fit.gene_names))
        sigma = table["sigma"].fillna(fit.sigmas[middle(fit.sigmas.tolist())])
        contrast, niche = among("contrast", fit.contrast_names), among("niche_type", fit.niche_names)
        return cls(row, contrast, fit.sigmas.searchsorted(sigma), niche)


@dataclass(frozen=True)
class Needed:
    rows: Array  # ascending: the called genes in their index types and in their ligands' senders, and `is_typical`
    is_typical: Array  # (rows,): drawn from the panel, to say what the typical gene does
    tests: Array  # (index, contrasts, bandwidths, niches): a mask of what is asked of those rows

    @classmethod
    def of(cls, fit: Fit, calls: Calls) -> Self:
        genes, tests = fit.genes, np.zeros(fit.centre.shape, bool)
        sender = (fit.own_niches * fit.index.n_cells.sum(1)[:, None]).argmax(0)[calls.niche]
        in_sender = rows_of(fit, fit.index.cell_type[sender], genes.gene[calls.row])
        has_sender = np.isin(calls.niche, of_kind(fit.niches, "ligand")) & (in_sender >= 0)
        is_called, is_typical = np.zeros((2, len(genes.gene)), bool)
        for row in (calls.row, np.where(has_sender, in_sender, calls.row)):
            is_called[row] = tests[genes.index[row], calls.contrast, calls.bandwidth, calls.niche] = True
        # Enough that neither centring nor the spots' correction is held back for want of genes.
        n_typical = max(TYPICAL_GENES, 2 * int(fit.centring[1]), GENES_TO_UNMIX * fit.has_spots)
        can_be = genes.background & ~fit.is_mostly_leaked & tests.any((1, 2, 3))[genes.index]
        is_typical[drawn_in_each_type(fit, can_be, n_typical)] = True
        if fit.has_spots:
            # A gene is fitted in all the types at once, and its effects spill between them.
            is_called, is_typical = (np.isin(genes.gene, genes.gene[chosen]) for chosen in (is_called, is_typical))
            tests[:] = tests.any(0)
        rows = np.flatnonzero(is_called | is_typical)
        return cls(rows, is_typical[rows], tests)


def rows_of(fit: Fit, cell_type: Array, gene: Array) -> Array:
    """The rows of some genes in some cell types, or -1."""
    row_of = np.full((len(fit.type_names), len(fit.gene_names)), -1)
    row_of[fit.index.cell_type[fit.genes.index], fit.genes.gene] = np.arange(len(fit.genes.gene))
    return row_of[cell_type, gene]


def drawn_in_each_type(fit: Fit, can_be: Array, n: int) -> Array:
    """At most so many of the rows in a mask from each index type, as the pilot is drawn."""
    names = [fit.gene_names[gene] for gene in fit.genes.gene]
    return np.concatenate([drawn_by_name(names, rows[can_be[rows]])[:n] for rows in members(fit.genes.index)])
