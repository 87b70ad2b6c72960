"""Write and read the steps of an analysis.

Whole entries are assigned, last of all, so that a view leaves its parent alone and an error leaves nothing half done.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from spide_scverse._arrays import Array
from spide_scverse._data.checks.arguments import check_key
from spide_scverse._data.stored.migrations import MIGRATIONS
from spide_scverse._data.stored.schema import decode, encode
from spide_scverse._messages import listed
from spide_scverse._model import Answer, Calibration, Fit, FitInfo, NicheInfo, Results, as_json

FORMAT_VERSION = 1 + len(MIGRATIONS)
# Each step, and the one that it is made from.
NEEDS = {
    "niches": None,
    "fit": "niches",
    "test": "fit",
    "calibrate": "test",
    "gene_sets": "test",
    "sensitivity": "test",
    "composition": "niches",
    "proximity": "niches",
    "regions": None,
}
ANSWERS = ("composition", "proximity", "gene_sets", "regions")


def niche_key(key: str, sigma: float) -> str:
    return f"{key}_niche_{sigma:g}"


def position_key(key: str) -> str:
    return f"{key}_position"


def depth_key(key: str) -> str:
    return f"{key}_depth"


def check_writable(adata: AnnData, key: str) -> None:
    check_key(key)
    if key in adata.uns and not _is_analysis(adata.uns[key]):
        raise ValueError(f"uns[{key!r}] holds something else, which would be lost. Choose another `key`.")
    if key in adata.uns:
        _check_version(adata, key)
    check_can_hold(adata)


def check_can_hold(adata: AnnData) -> None:
    if adata.is_view and adata.isbacked:
        raise ValueError("A view of a file on disk cannot hold results. Load it with `.to_memory()` first.")


def write_niches(adata: AnnData, key: str, info: NicheInfo, position: Array, values: list[Array]) -> None:
    earlier = re.compile(re.escape(key) + r"_(niche_[\d.e+-]+|depth)")
    arrays = {name: value for name, value in adata.obsm.items() if not earlier.fullmatch(name)}
    arrays |= {niche_key(key, sigma): columns for sigma, columns in zip(info.sigmas, values, strict=True)}
    adata.obsm = arrays | {position_key(key): position}
    _write(adata, key, "niches", {"info": as_json(encode(info))})


def write_fit(adata: AnnData, key: str, info: FitInfo, fit: Fit, depth: Array) -> None:
    adata.obsm[depth_key(key)] = depth[:, None]
    _write(adata, key, "fit", {"info": as_json(encode(info)), **encode(fit)})


def write_results(adata: AnnData, key: str, results: Results) -> None:
    _write(adata, key, "test", encode(results))


def write_calibrations(adata: AnnData, key: str, calibrations: dict[str, Calibration]) -> None:
    _write(adata, key, "calibrate", {test: encode(calibration) for test, calibration in calibrations.items()})


def write_answer(
    adata: AnnData, key: str, step: str, table: pd.DataFrame, excluded: pd.DataFrame, arguments: Mapping[str, Any]
) -> None:
    _write(adata, key, step, encode(Answer(table, excluded, as_json(arguments))))


def read_niche_info(adata: AnnData, key: str) -> NicheInfo:
    return decode(NicheInfo, json.loads(_read(adata, key, "niches")["info"]))


def read_fit_info(adata: AnnData, key: str) -> FitInfo:
    return decode(FitInfo, json.loads(_read(adata, key, "fit")["info"]))


def check_not_outdated(adata: AnnData, key: str) -> None:
    if read_fit_info(adata, key).is_outdated:
        raise ValueError(
            f"The analysis {key!r} was fitted by an earlier release, with another model of leakage. Its stored tables "
            "can be read, but this needs `tl.fit` and `tl.test` to be run again."
        )


def read_fit(adata: AnnData, key: str) -> Fit:
    return decode(Fit, _read(adata, key, "fit"), niches=read_niche_info(adata, key).niches)


def read_results(adata: AnnData, key: str) -> Results:
    return decode(Results, _read(adata, key, "test"))


def read_calibrations(adata: AnnData, key: str) -> dict[str, Calibration]:
    """By test, for those that have one."""
    entries = _read(adata, key, "calibrate") if has(adata, key, "calibrate") else {}
    return {test: decode(Calibration, entry) for test, entry in entries.items()}


def read_answer(adata: AnnData, key: str, step: str) -> Answer:
    return decode(Answer, _read(adata, key, step))


def has(adata: AnnData, key: str, step: str) -> bool:
    return _is_analysis(adata.uns.get(key)) and step in adata.uns[key]


def only_answer(adata: AnnData, key: str) -> str | None:
    """The step that a reader means when there is no fit to read."""
    return None if has(adata, key, "fit") else next((step for step in ANSWERS if has(adata, key, step)), None)


def _is_analysis(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "format_version" in entry


def _lineage(step: str | None) -> list[str]:
    """The step, after all that it is made from."""
    return [*_lineage(NEEDS[step]), step] if step else []


def _write(adata: AnnData, key: str, step: str, entry: dict[str, Any]) -> None:
    """Store one step, and drop the steps that depended on it."""
    kept = (name for name in NEEDS if _is_whole(adata, key, name) and step not in _lineage(name))
    steps = {name: _read_step(adata, key, name) for name in kept} | {step: entry}
    counted = {name: values | {"n_values": _n_values(values)} for name, values in steps.items()}
    adata.uns[key] = {"format_version": FORMAT_VERSION, **counted}


def _is_whole(adata: AnnData, key: str, step: str) -> bool:
    return has(adata, key, step) and adata.uns[key][step].get("n_values") == _n_values(adata.uns[key][step]) - 1


def _n_values(entry: Mapping[str, Any]) -> int:
    """How many values an entry holds: `concat` can keep some and drop others."""
    return sum(_n_values(value) if isinstance(value, dict) else 1 for value in entry.values())


def _read(adata: AnnData, key: str, step: str) -> dict[str, Any]:
    if not _is_analysis(adata.uns.get(key)):
        others = [name for name, entry in adata.uns.items() if _is_analysis(entry)]
        hint = f" Or name another analysis with `key=`: there are {listed(others)}." if others else ""
        cause = ", as `concat` leaves it" if position_key(key) in adata.obsm else ""
        raise ValueError(
            f"uns has no analysis {key!r}{cause}. Run `tl.{_lineage(step)[0]}` on this object first.{hint}"
        )
    _check_version(adata, key)
    for needed in _lineage(step):
        if not _is_whole(adata, key, needed):
            raise ValueError(f"The analysis {key!r} has no result of `tl.{needed}`. Run that first.")
    return _read_step(adata, key, step)


def _read_step(adata: AnnData, key: str, step: str) -> dict[str, Any]:
    """In memory, and in the present format."""
    entry = {name: _in_memory(value) for name, value in adata.uns[key][step].items() if name != "n_values"}
    for migrate in MIGRATIONS[adata.uns[key]["format_version"] - 1 :]:
        entry = migrate(step, entry)
    return entry


def _in_memory(value: Any) -> Any:
    """`read_lazy` leaves the arrays and frames of `uns` on disk."""
    if isinstance(value, dict):
        return {name: _in_memory(inner) for name, inner in value.items()}
    if hasattr(value, "to_memory"):
        return value.to_memory()
    return value.compute(scheduler="sync") if hasattr(value, "dask") else value


def _check_version(adata: AnnData, key: str) -> None:
    if (version := adata.uns[key]["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"uns[{key!r}] has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade spide_scverse."
        )
