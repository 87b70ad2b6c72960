"""Which ligands are taken from which cell types, and how much of each every cell gives."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._cells.survey import libraries_and_totals
from spide_scverse._data import limits
from spide_scverse._data.checks.raw_counts import checked_counts
from spide_scverse._data.features import read_features
from spide_scverse._data.obs import text, texts
from spide_scverse._data.variables import read_sizes
from spide_scverse._messages import listed, require_known
from spide_scverse._model import Niche, names_of

type Ligands = Mapping[Any, Any] | pd.DataFrame | Iterable[str]
# Counts per cell. About a tenth of the cells then have a count, which is the usual rule for expressing a gene.
MIN_MEAN_COUNT = 0.1
# Of a ligand's share of the counts in the type with most of it. Less could have leaked in from there.
MIN_SHARE_OF_TOP = 0.5
ONLY_COUNTS = (
    "Expected counts, as from proseg or SoupX, can be rounded into that layer. Ligands cannot be taken from proteins' "
    "intensities: leave `ligands` out, or label the cells that have the ligand as a type of their own."
)


@dataclass(frozen=True)
class Sources:
    """A source is one gene in one sender."""

    niches: list[Niche]
    amounts: Array  # (cells, sources): depth-normalised, with a mean of 1 in the sender's cells
    first: Array  # (niches,): where the sources of each niche start

    @classmethod
    def of(
        cls,
        adata: AnnData,
        ligands: Ligands,
        senders: list[Niche],
        sender: Array,
        layer: str | None,
        size_key: str | None,
        n_jobs: int,
    ) -> Self:
        """`sender` is each cell's position among the `senders`, or -1."""
        features, counts = read_features(adata, None), checked_counts(adata, layer, n_jobs, otherwise=ONLY_COUNTS)[0]
        library, totals, _ = libraries_and_totals(counts, features.is_gene, sender, len(senders), sender)
        library = library if size_key is None else np.fmax(read_sizes(adata, size_key), library)
        position = {name: number for number, name in enumerate(features.names) if features.is_gene[number]}
        if isinstance(ligands, Mapping):
            pairs = _named_pairs(ligands, position, names_of(senders))
        else:
            pairs = _expressed_pairs(ligands, position, totals, sender, library)
        limits.LIGANDS.check(len(pairs), "`ligands`")

        niches = [
            Niche(f"{name} from {senders[k].name}", senders[k].types, genes=subunits(name, position))
            for name, k in pairs
        ]
        sources = [(position[gene], k) for niche, (_, k) in zip(niches, pairs, strict=True) for gene in niche.genes]
        genes = np.unique([gene for gene, _ in sources])
        values, amounts = counts.read(np.arange(adata.n_obs), genes), np.zeros((len(sender), len(sources)), np.float32)
        for number, (gene, k) in enumerate(sources):
            if totals[k, gene] == 0:
                raise ValueError(f"{senders[k].name!r} has no count of {features.names[gene]!r}. Name another sender.")
            cells = np.flatnonzero(sender == k)
            share = values[cells, genes.searchsorted(gene)] / library[cells].clip(1)
            amounts[cells, number] = share / share.mean()
        return cls(niches, amounts, np.cumsum([0, *(len(niche.genes) for niche in niches[:-1])]))

    def by_niche(self, sums: Array) -> Array:
        """From the kernel sums of the amounts. A complex has as much as its scarcest subunit."""
        return sums if sums.shape[1] == len(self.niches) else np.minimum.reduceat(sums, self.first, 1)


def subunits(name: str, genes: Collection[str]) -> list[str]:
    """The genes that a name joins with underscores, which theirs may hold too. None, unless they are all there."""
    if name in genes:
        return [name]
    for at, letter in enumerate(name):
        if letter == "_" and name[:at] in genes and (rest := subunits(name[at + 1 :], genes)):
            return [name[:at], *rest]
    return []


def read_resource(resource: pd.DataFrame, argument: str) -> pd.DataFrame:
    """The distinct pairs of ligand and receptor, as text."""
    if not isinstance(resource, pd.DataFrame) or not {"ligand", "receptor"} <= set(resource.columns):
        raise ValueError(f"`{argument}` must be a DataFrame with the columns 'ligand' and 'receptor', as liana gives.")
    return resource[["ligand", "receptor"]].astype(object).dropna().map(text).drop_duplicates()


def _named_pairs(ligands: Mapping[Any, Any], genes: Collection[str], senders: list[str]) -> list[tuple[str, int]]:
    pairs = [(text(name), sender) for name, own in ligands.items() for sender in texts(own) or []]
    if not pairs:
        raise ValueError("`ligands` names no sender. Give each ligand a cell type, or leave `ligands` out.")
    require_known([name for name, _ in pairs if not subunits(name, genes)], genes, "ligands", "the genes")
    require_known([sender for _, sender in pairs], senders, "ligands", "the cell types, as they are after any `merge`")
    return [(name, senders.index(sender)) for name, sender in pairs]


def _expressed_pairs(
    ligands: pd.DataFrame | Iterable[str], position: dict[str, int], totals: Array, sender: Array, library: Array
) -> list[tuple[str, int]]:
    is_table = isinstance(ligands, pd.DataFrame)
    names = sorted(
        texts(read_resource(ligands, "ligands")["ligand"] if isinstance(ligands, pd.DataFrame) else ligands) or []
    )
    if not is_table:
        require_known([name for name in names if not subunits(name, position)], position, "ligands", "the genes")
    own = sender >= 0
    mean, share = (totals / np.bincount(sender[own], by, len(totals)).clip(1)[:, None] for by in (None, library[own]))
    expresses = (mean >= MIN_MEAN_COUNT) & (share >= MIN_SHARE_OF_TOP * share.max(0))
    on_panel = {name: [position[gene] for gene in genes] for name in names if (genes := subunits(name, position))}
    if not on_panel:
        raise ValueError(
            f"None of the ligands ({listed(names, 3)}) is among the genes ({listed(position, 3)}). Use a table for "
            "this species, and gene symbols as `var_names`."
        )
    pairs = [(name, k) for name, genes in on_panel.items() for k in np.flatnonzero(expresses[:, genes].all(1)).tolist()]
    if not pairs:
        raise ValueError(
            f"No cell type has {MIN_MEAN_COUNT} counts per cell of any ligand ({listed(on_panel)}). To take one all "
            "the same, name its sender: `ligands={ligand: cell type}`."
        )
    return pairs
