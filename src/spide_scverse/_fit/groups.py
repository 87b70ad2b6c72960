"""The niches that are fitted together: the cell types first, and then those that are each tested alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spide_scverse._arrays import chunks, middle
from spide_scverse._fit.context import Context, Shared
from spide_scverse._fit.screening import TOLERANCE
from spide_scverse._model import of_kind

# Ligands share their passes over the cells, unless they are few. Larger groups lose that to the algebra on patients.
FEW_LIGANDS, LIGANDS_PER_GROUP = 4, 20


@dataclass(frozen=True)
class Group:
    niches: slice
    context: Context
    fitted: list[int]  # the bandwidths that it is fitted at
    shown: list[int]  # for each of all the bandwidths, a position among those

    @classmethod
    def of(cls, context: Context, niches: slice) -> Self:
        cells, own, every = context.cells, context.niches[niches], list(range(len(context.cells.niches)))
        n_types = len(of_kind(context.niches, "type"))
        n_fixed = n_types if own[0].kind != "type" and context.settings.adjust else 0
        fitted, shown = (every, every) if own[0].has_bandwidth else ([middle(every)], [0] * len(every))
        cells = replace(cells, niches=[cells.niches[bandwidth].holding(n_fixed)[niches] for bandwidth in fitted])
        # The block's size was set for the cell types' columns.
        growth = cells.elements_per_gene(n_fixed + len(own)) / cells.elements_per_gene(n_types)
        size = max(round(context.block_size / max(growth, 1)), 1)
        # Beside the types, ligands have small slopes, and the evidence takes the last step to them.
        settings = replace(context.settings, tol=TOLERANCE) if n_fixed and len(own) > 1 else context.settings
        return cls(niches, replace(context, cells=cells, settings=settings, niches=own, block_size=size), fitted, shown)

    @classmethod
    def with_niche(cls, context: Context, niche: int) -> Self:
        """The least that gives one niche's slope."""
        n_types = len(of_kind(context.niches, "type"))
        return cls.of(context, slice(0, n_types) if niche < n_types else slice(niche, niche + 1))

    def part_of(self, shared: Shared) -> Shared:
        if shared.variances is None:
            return shared
        variances = np.hstack([shared.variances[:, :1], shared.variances[:, 1:][:, self.niches]])
        return replace(shared, variances=variances[self.fitted])


def niche_groups(context: Context) -> Iterator[Group]:
    """In the order of the niches."""
    n_types, n_ligands = (len(of_kind(context.niches, kind)) for kind in ("type", "ligand"))
    can_share = n_ligands > FEW_LIGANDS and context.settings.rules.estimator == "tiled"
    yield Group.of(context, slice(0, n_types))
    for some in chunks(n_ligands, LIGANDS_PER_GROUP if can_share else 1):
        yield Group.of(context, slice(n_types + some.start, n_types + some.stop))
    for gradient in range(n_types + n_ligands, len(context.niches)):
        yield Group.of(context, slice(gradient, gradient + 1))
