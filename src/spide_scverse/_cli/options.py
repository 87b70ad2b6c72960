"""Options that are read off the library's signatures and docstrings, so that the two cannot drift apart."""

import argparse
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import pandas as pd

type Step = Callable[..., None]
# These have a form of their own on the command line.
SPECIAL: dict[str, dict[str, Any]] = {
    "merge": {
        "nargs": "+",
        "action": "append",
        "metavar": ("NAME", "TYPE"),
        "help": "A niche that sums several types and replaces them, as in --merge T 'CD4 T' 'CD8 T'. May be repeated.",
    },
    "ligands": {
        "metavar": "LIGAND",
        "help": "Genes whose expression in nearby cells is a niche: each as GENE=TYPE, or each as GENE to take the "
        "types that express it, or one CSV file with the columns ligand and receptor.",
        "nargs": "+",
    },
    "library_key": {
        "metavar": "TEXT",
        "help": "The column of obs with the sections: connected pieces of one patient's tissue.",
    },
    "progress": {"action": argparse.BooleanOptionalAction, "help": "Show a progress bar. Default: in a terminal."},
    "rng": {"type": int, "metavar": "SEED", "help": "The seed of the shuffles."},
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def keywords(step: Step) -> dict[str, inspect.Parameter]:
    return {name: one for name, one in inspect.signature(step).parameters.items() if one.kind is one.KEYWORD_ONLY}


def add_options(group: argparse._ActionsContainer, step: Step, without: Collection[str] = ()) -> None:
    """An option for each keyword. One that is not given is not passed on, so the library's default holds."""
    entries = re.findall(r"^(\w.*)\n((?: .*\n)+)", (step.__doc__ or "").partition("\nReturns\n")[0], re.MULTILINE)
    described = {name: " ".join(text.split()) for names, text in entries for name in names.split(", ")}
    for name, parameter in keywords(step).items():
        if name not in without:
            default = parameter.default
            text = as_options(described[name], keywords(step)).replace("`", "")
            if default not in (None, parameter.empty):
                text += f" Default: {' '.join(map(str, default)) if isinstance(default, tuple) else default}."
            form: dict[str, Any] = {
                "help": text.replace("%", "%%"),
                "required": default is parameter.empty and name != "library_key",
            }
            form |= SPECIAL.get(name) or _form(parameter.annotation)
            group.add_argument(flag(name), default=argparse.SUPPRESS, **form)


def given(step: Step, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in keywords(step) if name in options}


def as_options(text: str, names: Collection[str]) -> str:
    """The library's words for its arguments, as in `sample_key=`, in the command's."""
    return re.sub(r"`(\w+)=?`", lambda found: flag(found[1]) if found[1] in names else found[0], text)


def merged(groups: list[list[str]]) -> dict[str, list[str]]:
    if any(len(group) < 2 for group in groups) or len({group[0] for group in groups}) < len(groups):
        raise ValueError("Each --merge takes a name of its own and then the types, as in --merge T 'CD4 T' 'CD8 T'.")
    return {name: types for name, *types in groups}


def ligands(words: list[str]) -> pd.DataFrame | list[str] | dict[str, list[str]]:
    if len(words) == 1 and words[0].lower().endswith(".csv"):
        return pd.read_csv(Path(words[0]))
    if not any("=" in word for word in words):
        return words
    senders: dict[str, list[str]] = {}
    for gene, _, sender in (word.partition("=") for word in words):
        if not sender:
            raise ValueError(f"--ligands names the sender of some genes and not of {gene!r}. Write each as GENE=TYPE.")
        senders.setdefault(gene, []).append(sender)
    return senders


def _form(annotation: Any) -> dict[str, Any]:
    if get_origin(annotation) is Literal:
        return {"choices": get_args(annotation)}
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    kinds = get_args(annotation) or (annotation,)
    kind = next((number for number in (float, int) if number in kinds), str)
    several = {"nargs": "+", "action": "extend"} if any(get_origin(one) is Sequence for one in kinds) else {}
    return {"type": kind, "metavar": "TEXT" if kind is str else "NUMBER", **several}
