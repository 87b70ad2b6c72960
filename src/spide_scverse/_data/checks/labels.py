"""Checks of labels that could be slips."""

import pandas as pd

from spide_scverse._messages import listed

COULD_BE_MISSING = ("none", "na", "n/a", "#n/a", "nan", "null", "")


def check_labels(values: pd.Categorical, name: str | None, meant: str | None = None) -> None:
    """Refuse labels that could be one, or could be none. A reference that the user named is `meant`."""
    spellings: dict[str, list[str]] = {}
    for label in values.categories:
        spellings.setdefault(" ".join(label.split()).casefold(), []).append(label)
    for plain, found in spellings.items():
        if len(found) > 1:
            raise ValueError(
                f"obs[{name!r}] has the labels {listed(found)}, which differ only by case or spaces. Spell them alike "
                "if they are the same, or rename one if they are not."
            )
        if plain in COULD_BE_MISSING and found[0] != meant:
            raise ValueError(
                f"obs[{name!r}] has the label {found[0]!r}, which could stand for a missing value. Set it to NaN to "
                "leave those cells out, or rename it if it is a real label."
            )
