"""The wording that error messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


def listed(names: Iterable[object], most: int = 8) -> str:
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def require_known(names: Iterable[str], known: Iterable[object], argument: str, where: str) -> None:
    """Refuse names that are not known, and list the near ones."""
    options = dict.fromkeys(map(str, known))
    unknown = [name for name in names if name not in options]
    if unknown:
        folded = {option.casefold(): option for option in options}
        near = [folded[match] for name in unknown[:8] for match in get_close_matches(str(name).casefold(), folded)]
        hint = (
            f"Did you mean {listed(dict.fromkeys(near))}?" if near else f"There are: {listed(options, 20) or 'none'}."
        )
        raise ValueError(f"`{argument}`: {listed(unknown)} is not among {where}. {hint}")
