"""A niche is a named column with a value per cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from spide_scverse._arrays import Array

TRANSFORMS: dict[str, Callable[[Array], Array]] = {"log1p": np.log1p, "identity": np.asarray}


@dataclass(frozen=True)
class Niche:
    name: str
    types: list[str] = field(default_factory=list)  # the cell types that it counts, in which it is not tested
    transform: str = "log1p"  # from the stored values to those that slopes are on
    has_bandwidth: bool = True  # without one, its column is the same at every bandwidth
    genes: list[str] = field(default_factory=list)  # a ligand's subunits, which are not tested against it

    @property
    def kind(self) -> str:
        """An analysis has its cell types first, then its ligands, then its gradients."""
        return "ligand" if self.genes else "type" if self.types else "gradient"

    def scaled(self, stored: Array) -> Array:
        return TRANSFORMS[self.transform](stored.astype(float))


def names_of(niches: Sequence[Niche]) -> list[str]:
    return [niche.name for niche in niches]


def of_kind(niches: Sequence[Niche], kind: str) -> Array:
    """The positions of the niches of one kind."""
    return np.flatnonzero([niche.kind == kind for niche in niches])


def counted_types(niches: Sequence[Niche], types: Sequence[str]) -> Array:
    """Whether each niche counts each type (types, niches)."""
    return np.array([[name in niche.types for niche in niches] for name in types])
