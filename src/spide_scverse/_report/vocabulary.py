"""The words for what was measured, in what, and against what."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd

from spide_scverse._model import NicheInfo, Settings

WORDING = tomllib.loads((files("spide_scverse._report") / "templates/wording.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Words:
    cell: str
    gene: str
    counts: str
    patient: str
    differs: str

    @classmethod
    def of(cls, niches: NicheInfo, settings: Settings, in_blocks: bool) -> Self:
        is_protein = settings.measure == "intensity"
        return cls(
            cell="spot" if niches.proportions_key else "cell",
            gene="protein" if is_protein else "gene",
            counts="intensity" if is_protein else "counts",
            patient="spatial block" if in_blocks else "sample",
            differs="go with the risk of the event" if settings.event else "depend on the condition",
        )

    def say(self, section: str, name: str) -> str:
        return WORDING[section][name].format_map(vars(self))

    def reading(self, test: str) -> str:
        return self.say("readings", test) if test in WORDING["readings"] else ""

    def glossary(self, columns: Iterable[str]) -> dict[str, str]:
        used = set(columns)
        return {name: self.say("columns", name) for name in WORDING["columns"] if name in used}


def number(value: Any) -> str:
    """Any value of a table, as the page shows it."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if pd.isna(value):
        return ""
    if not isinstance(value, Real):
        return str(value)
    is_count = isinstance(value, Integral) or abs(float(value)) >= 999.5
    return f"{value:,.0f}" if is_count else f"{value:.3g}"
