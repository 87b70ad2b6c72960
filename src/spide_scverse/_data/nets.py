"""Read gene sets from a dict, a GMT or GMX file or a source/target table, and match them to the panel."""

import csv
import gzip
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from spide_scverse._data import limits
from spide_scverse._data.obs import text, texts
from spide_scverse._messages import listed, require_known

type Net = Mapping[Any, Iterable[Any]] | pd.DataFrame | str | PathLike[str]


def read_gene_sets(net: Net, genes: list[str]) -> tuple[list[str], sparse.csr_array]:
    """The sets' names, and which of the genes each holds (sets, genes)."""
    if isinstance(net, pd.DataFrame):
        sets = _from_table(net)
    elif isinstance(net, Mapping):
        sets = {text(name): texts(members) or [] for name, members in net.items()}
    else:
        sets = _from_file(Path(net))
    limits.GENE_SETS.check(len(sets), "`net`")
    named = [gene for members in sets.values() for gene in members]
    row = np.repeat(np.arange(len(sets)), [len(members) for members in sets.values()])
    code, distinct = pd.factorize(np.array(named, object))
    column = pd.Index(genes).get_indexer(pd.Index(distinct))[code]
    found = column >= 0
    folded = set(map(str.casefold, genes))
    # A few symbols, such as C3, are spelt alike in mice and in humans.
    if found.sum() <= np.array([gene.casefold() in folded for gene in distinct], int)[code].sum() / 2:
        raise ValueError(
            f"{'Few' if found.any() else 'No'} genes of the sets are in var_names. The sets spell them "
            f"{listed(dict.fromkeys(named), 4) or 'nothing: they are empty'}; var_names has {listed(genes, 4)}. "
            "Use sets of the same species, with the same kind of identifier."
        )
    return list(sets), sparse.csr_array(
        (np.ones(found.sum(), np.float32), (row[found], column[found])), (len(sets), len(genes))
    )


def _from_table(table: pd.DataFrame) -> dict[str, list[str]]:
    require_known(["source", "target"], table.columns, "net", "its columns")
    weight = pd.to_numeric(table["weight"]) if "weight" in table else pd.Series(1, table.index)
    if (weight < 0).any():
        raise ValueError(
            "`net` has negative weights, but a set's genes are taken to move one way. Keep one sign, as in "
            "`net.query('weight > 0')`, or make two sets of each."
        )
    kept = table[weight != 0].dropna(subset=["source", "target"])
    return {text(name): texts(targets) or [] for name, targets in kept.groupby("source", observed=True)["target"]}


def _from_file(path: Path) -> dict[str, list[str]]:
    """A GMT file has a line per set: its name, perhaps a description, and its genes. A GMX file has a column each."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = file.read().splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    suffixes = [suffix.lower() for suffix in path.suffixes]
    rows = [
        [field.strip() for field in row] for row in csv.reader(lines, delimiter="," if ".csv" in suffixes else "\t")
    ]
    if rows and {"source", "target"} <= set(rows[0]):
        return _from_table(pd.DataFrame([row for row in rows[1:] if any(row)], columns=rows[0]).replace("", None))
    if ".gmx" in suffixes:
        rows = [list(column) for column in zip_longest(*rows, fillvalue="")]
    elif ".gmt" not in suffixes and len({row[0] for row in rows if any(row)}) < sum(map(any, rows)) / 2:
        raise ValueError(
            f"{path.name} looks like a table. Name its columns `source` (the set) and `target` (the gene)."
        )
    for number, row in enumerate(rows, 1):
        if len(row) == 1 and row[0]:
            raise ValueError(f"Line {number} of {path.name} has no tab. A GMT file has tabs between its fields.")
    named = [row for row in rows if row and row[0]]
    # A description that is kept does no harm unless it is a gene, as when it repeats the name of a regulator.
    has_descriptions = any(not row[1] or " " in row[1] for row in named) or all(row[1] == row[0] for row in named)
    sets: dict[str, list[str]] = {}
    for name, *fields in named:
        members = list(dict.fromkeys(filter(None, fields[has_descriptions:])))
        if sets.setdefault(name, members) != members:
            raise ValueError(f"{path.name} has two different sets named {name!r}. Rename one.")
    return sets
