"""The columns of the table: which are genes, and which are control probes, proteins or other features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from anndata import AnnData, Raw

from spide_scverse._arrays import Array
from spide_scverse._messages import listed, require_known
from spide_scverse._model import Exclusion

CONTROL_PROBE = re.compile(
    r"NegPrb|Negative[-_ ]?\d|NegControl|SystemControl|FalseCode|Blank[-_ \d]|(Unassigned|Deprecated)Codeword"
    r"|Intergenic|antisense_",
    re.IGNORECASE,
)
# As 10x Genomics' files name them.
FEATURE_TYPES, GENE_EXPRESSION = "feature_types", "Gene Expression"


@dataclass(frozen=True)
class Features:
    names: list[str]
    is_gene: Array
    exclusions: list[Exclusion]

    def asked(self, chosen: list[str] | None) -> Array:
        return self.is_gene if chosen is None else np.isin(np.array(self.names, object), chosen)


def read_features(adata: AnnData, chosen: list[str] | None) -> Features:
    """The features, once their names are seen to be distinct and the chosen ones to be genes."""
    if adata.n_vars == 0:
        raise ValueError("The table has no genes.")
    if not adata.var_names.is_unique:
        repeated = adata.var_names[adata.var_names.duplicated()].unique()
        raise ValueError(f"Duplicate gene names: {listed(repeated)}. Run `adata.var_names_make_unique()`.")
    names = [str(name) for name in adata.var_names]
    reasons = {number: f"not a gene, but {kind!r}" for number, kind in other_features(adata).items()}
    reasons |= dict.fromkeys(np.flatnonzero(is_control_probe(names)).tolist(), "a control probe")
    is_gene = ~np.isin(np.arange(len(names)), list(reasons))
    require_known(chosen or [], np.array(names)[is_gene], "genes", "the genes (controls and other features aside)")
    return Features(names, is_gene, [Exclusion("gene", reasons[number], names[number]) for number in sorted(reasons)])


def is_control_probe(names: Sequence[str]) -> Array:
    return np.array([bool(CONTROL_PROBE.match(name)) for name in names], bool)


def other_features(adata: AnnData | Raw) -> dict[int, str]:
    """The type of each column that is marked as something other than a gene, where others are marked as genes."""
    if FEATURE_TYPES not in adata.var.columns:
        return {}
    kinds = np.asarray(adata.var[FEATURE_TYPES]).tolist()
    others = {number: kind for number, kind in enumerate(kinds) if isinstance(kind, str) and kind != GENE_EXPRESSION}
    return others if GENE_EXPRESSION in kinds else {}
