"""Checks of plain arguments."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any, get_args

import numpy as np
import torch

from spide_scverse._data import limits
from spide_scverse._data.obs import text, texts
from spide_scverse._messages import require_known
from spide_scverse._model import METHODS, Compared, DfMethod, Measure, MethodName, Random, Resources, Settings, Stage1
from spide_scverse._run.device import local_device
from spide_scverse._run.threads import default_threads

TESTS = ("condition", "pooled", "celltype", "overall", "composition", "proximity", "gene_sets", "regions")


def check_key(key: str) -> None:
    if not re.fullmatch(r"[^\W_][\w.-]*", key):
        raise ValueError(
            f"key={key!r} cannot be saved. Start with a letter, and use letters, digits, '_', '-' and '.'."
        )


def check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < np.inf:
            raise ValueError(f"`{name}` must be a finite number above 0, not {number}.")


def check_share(**shares: float | None) -> None:
    for name, share in shares.items():
        if share is not None and not 0 <= share <= 1:
            raise ValueError(f"`{name}` is a share between 0 and 1, such as 0.05, not {share}.")


def check_whole(least: int, **numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, Integral) and number >= least):
            raise ValueError(f"`{name}` must be a whole number of at least {least}, not {number!r}.")


def check_choices(**choices: tuple[str, Any]) -> None:
    """Each is a value, and the Literal that it should be in."""
    for name, (value, literal) in choices.items():
        require_known([value], get_args(literal), name, "the choices")


def checked_settings(available_sigmas: list[float], given: Mapping[str, Any]) -> Settings:
    """The settings among a function's arguments, with every label as text."""
    arguments = {field.name: given[field.name] for field in fields(Settings) if given.get(field.name) is not None}
    for name in {"index", "niche", "genes", "covariates"} & set(arguments):
        arguments[name] = texts(arguments[name])
    for name in {"reference", "interaction_reference"} & set(arguments):
        arguments[name] = text(arguments[name])
    sigmas = [available_sigmas[bandwidth] for bandwidth in find_bandwidths(given["sigma"], available_sigmas)]
    arguments |= {"sigmas": sigmas, "sample_key": given["sample_key"], "leakage": bool(given.get("leakage"))}
    arguments["adjust"] = bool(given.get("adjust", True))
    settings = Settings(**arguments)
    _check_method(settings)
    _check_design(settings)
    check_choices(measure=(settings.measure, Measure))
    check_whole(1, min_cells=settings.min_cells, max_iter=settings.max_iter, min_detected=settings.min_detected)
    check_whole(2, min_samples=settings.min_samples)
    check_positive(tol=settings.tol)
    for name in ("index", "niche", "genes"):
        if getattr(settings, name) == []:
            raise ValueError(f"`{name}` is empty. Name at least one, or leave it out to take all.")
    return settings


def _check_design(settings: Settings) -> None:
    check_choices(contrasts=(settings.contrasts, Compared))
    of_levels = ("reference", "contrasts", "interaction")
    needs = dict.fromkeys([*of_levels, "event"], "condition") | {"interaction_reference": "interaction"}
    given = [name for name in needs if getattr(settings, name) != getattr(Settings, name)]
    for name in given:
        if getattr(settings, needs[name]) is None:
            raise ValueError(f"`{name}` needs `{needs[name]}`. Give both, or neither.")
        if name in of_levels and "event" in given:
            raise ValueError(f"`{name}` is for a condition with levels, and with `event` it is a time. Leave one out.")
    if "event" in given and (both := {settings.condition, settings.event} & set(settings.covariates)):
        raise ValueError(f"{both.pop()!r} is part of the outcome, so it cannot be in `covariates`. Leave it out there.")


def _check_method(settings: Settings) -> None:
    check_choices(method=(settings.method, MethodName), stage1=(settings.stage1, Stage1))
    check_choices(random=(settings.random, Random), df_method=(settings.df_method, DfMethod))
    if not 0 <= settings.ridge < np.inf:
        raise ValueError(f"`ridge` must be a finite number of at least 0, not {settings.ridge}.")
    for method, rules in METHODS.items():
        for name in rules.arguments if method != settings.method else ():
            if getattr(settings, name) != getattr(Settings, name):
                raise ValueError(f"`{name}` is for method={method!r}. Pass that too, or leave `{name}` out.")


def bandwidths(sigma: Any) -> list[float]:
    """One bandwidth or several, distinct and ascending."""
    sigmas = sorted({float(f"{value:g}") for value in np.ravel(sigma).astype(float)})
    if not sigmas:
        raise ValueError("`sigma` is empty. Give at least one bandwidth, in µm.")
    for value in sigmas:
        check_positive(sigma=value)
    limits.BANDWIDTHS.check(len(sigmas), "`sigma`")
    return sigmas


def find_bandwidths(sigma: Any, available: Any) -> list[int]:
    """Where the chosen bandwidths lie among those available; all of them for None."""
    names = [f"{value:g}" for value in available]
    chosen = names if sigma is None else [f"{value:g}" for value in bandwidths(sigma)]
    require_known(chosen, names, "sigma", f"this analysis's bandwidths ({', '.join(names)})")
    return [names.index(name) for name in chosen]


def checked_resources(
    device: str | torch.device, n_jobs: int | None, progress: bool, client: Any = None, block_size: int | None = None
) -> Resources:
    check_whole(1, block_size=block_size, n_jobs=n_jobs)
    kind = str(device).partition(":")[0]
    require_known([kind], ("auto", "cpu", "cuda"), "device", "the devices")
    if client is not None and not hasattr(client, "scheduler_info"):
        raise TypeError(
            f"`client` must be a dask.distributed Client, not {type(client).__name__}. Pass `Client(cluster)`."
        )
    if kind == "cpu" or (kind == "auto" and client is not None):
        device = "cpu"
    elif client is None:
        device = local_device(str(device))
    return Resources(block_size, str(device), n_jobs or default_threads(), progress, client)


def seed_of(rng: int | np.random.Generator | None) -> int:
    """A seed that can be stored, and gives the same draws again."""
    return int(rng if isinstance(rng, Integral) else np.random.default_rng(rng).integers(2**63))


def choose_test(test: str | None, available: Collection[str]) -> str:
    """The test asked for: by default the condition test, or the pooled test where there is no condition."""
    if test is None:
        return "condition" if "condition" in available else "pooled"
    if test in ("condition", "celltype", "overall") and "condition" not in available:
        raise ValueError("This fit has no condition. Ask for test='pooled', or run `tl.fit` with `condition=`.")
    require_known([test], available, "test", "the tests")
    return test


def one_bandwidth(sigma: float | None, available: Any) -> int:
    found = find_bandwidths(sigma, available)
    if len(found) > 1:
        raise ValueError(f"Choose one bandwidth with `sigma=`: {', '.join(f'{value:g}' for value in available)}.")
    return found[0]
