"""Read gene sets from a dict, a GMT file or a source/target table, and match them to the panel."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from spide_scverse._data import limits
from spide_scverse._data.messages import listed, require_known
from spide_scverse._data.table import text, texts

Net: TypeAlias = Mapping[Any, Iterable[Any]] | pd.DataFrame | str | PathLike[str]


def read_gene_sets(net: Net, genes: list[str]) -> tuple[list[str], sparse.csr_array]:
    """The sets' names, and which of the genes each holds (sets, genes)."""
    if isinstance(net, pd.DataFrame):
        sets = _from_table(net)
    elif isinstance(net, Mapping):
        sets = {text(name): texts(members) or [] for name, members in net.items()}
    else:
        sets = _from_gmt(Path(net))
    limits.GENE_SETS.check(len(sets), "`net`")
    named = [gene for members in sets.values() for gene in members]
    row = np.repeat(np.arange(len(sets)), [len(members) for members in sets.values()])
    column = pd.Index(genes).get_indexer(pd.Index(named))
    found = column >= 0
    folded = set(map(str.casefold, genes))
    # A few symbols, such as C3, are spelt alike in mice and in humans.
    if found.sum() <= sum(gene.casefold() in folded for gene in named) / 2:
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
    if "weight" in table and (table["weight"] < 0).any():
        raise ValueError(
            "`net` has negative weights, but a set's genes are taken to move one way. Keep one sign, as in "
            "`net.query('weight > 0')`, or make two sets of each."
        )
    kept = (table[table["weight"] != 0] if "weight" in table else table).dropna(subset=["source", "target"])
    return {text(name): texts(targets) or [] for name, targets in kept.groupby("source", observed=True)["target"]}


def _from_gmt(path: Path) -> dict[str, list[str]]:
    """Each line is a name, a description and the genes, with tabs between."""
    sets: dict[str, list[str]] = {}
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        name, *rest = (field.strip().strip('"') for field in line.split("\t"))
        if name and not rest:
            raise ValueError(f"Line {number} of {path.name} has no tab. A GMT file has tabs between its fields.")
        members = list(dict.fromkeys(gene for gene in rest[1:] if gene))
        if name and sets.setdefault(name, members) != members:
            raise ValueError(f"{path.name} has two different sets named {name!r}. Rename the one on line {number}.")
    return sets
