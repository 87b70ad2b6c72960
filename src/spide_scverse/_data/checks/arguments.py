"""Checks of plain arguments."""

import re
from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np

from spide_scverse._data import limits
from spide_scverse._data.messages import require_known
from spide_scverse._fit.cohort import Settings


def check_key(key: str) -> None:
    if not re.fullmatch(r"[^\W_][\w.-]*", key):
        raise ValueError(
            f"key={key!r} cannot be saved. Start with a letter, and use letters, digits, '_', '-' and '.'."
        )


def check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 < number < np.inf:
            raise ValueError(f"`{name}` must be a finite number above 0, not {number}.")


def check_whole(least: int, **numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, Integral) and number >= least):
            raise ValueError(f"`{name}` must be a whole number of at least {least}, not {number!r}.")


def check_settings(settings: Settings) -> None:
    check_whole(1, min_cells=settings.min_cells, max_iter=settings.max_iter, min_detected=settings.min_detected)
    check_whole(2, min_samples=settings.min_samples)
    check_positive(tol=settings.tol)
    for name in ("index", "niche", "genes"):
        if getattr(settings, name) == []:
            raise ValueError(f"`{name}` is empty. Name at least one, or leave it out to take all.")
    needs = {"reference": "condition", "interaction": "condition", "interaction_reference": "interaction"}
    for name, needed in needs.items():
        if getattr(settings, name) is not None and getattr(settings, needed) is None:
            raise ValueError(f"`{name}` needs `{needed}`. Give both, or neither.")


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


def resolve_device(device: str) -> str:
    import torch

    require_known([device.partition(":")[0]], ("auto", "cpu", "cuda"), "device", "the devices")
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "cpu" and not torch.cuda.is_available():
        raise ValueError("torch finds no CUDA device. Install a CUDA build of torch, or pass device='cpu'.")
    return device


def choose_test(test: str | None, available: Collection[str]) -> str:
    """The test asked for: by default the condition test, or the pooled test where there is no condition."""
    if test is None:
        return "condition" if "condition" in available else "pooled"
    if test == "condition" and test not in available:
        raise ValueError("This fit has no condition. Ask for test='pooled', or run `tl.fit` with `condition=`.")
    require_known([test], available, "test", "the tests")
    return test


def one_bandwidth(sigma: float | None, available: Any) -> int:
    found = find_bandwidths(sigma, available)
    if len(found) > 1:
        raise ValueError(f"Choose one bandwidth with `sigma=`: {', '.join(f'{value:g}' for value in available)}.")
    return found[0]
