"""Remarks on an analysis. They are stored as data, and worded when they are shown."""

from dataclasses import dataclass, field

from spide_scverse._messages import listed

WORDING = {
    "islands": "Separate islands of tissue are treated as sections of their own in: {names}.",
    "touching": (
        "These sections touch: {names}. Niches stop at their borders; if they are fields of view of one piece of "
        "tissue, give `library_key` the column that names that piece."
    ),
    "spatial blocks": (
        "The replicates are spatial blocks, so the conclusions are about these sections only, not about patients."
    ),
    "patient covariate": "The covariate {names} is fitted per patient, as {coding}.",
    "cell covariate": "The covariate {names} is fitted per cell, as {coding}.",
    "paired": "{names} is compared within patients.",
    "survival": (
        "The condition is the time to {names}, with {n} events. A positive estimate means a higher slope in the "
        "patients whose event came sooner than expected."
    ),
    "text": "{text}",
}


@dataclass(frozen=True)
class Note:
    kind: str  # a key of WORDING
    names: list[str] = field(default_factory=list)
    n_levels: int | None = None  # of a covariate with labels; or the number of events

    def __str__(self) -> str:
        coding = f"{self.n_levels} levels" if self.n_levels else "a number"
        return WORDING[self.kind].format(
            names=listed(self.names), coding=coding, n=self.n_levels, text="".join(self.names)
        )


@dataclass(frozen=True)
class Exclusion:
    """Something left out of the analysis."""

    kind: str
    reason: str
    name: str | None = None
    index_type: str | None = None
    n_cells: int | None = None
