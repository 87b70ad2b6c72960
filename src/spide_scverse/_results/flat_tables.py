"""The tests of the flat responses."""

from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, each_field, labelled
from spide_scverse._model import Estimates, Fit, Options
from spide_scverse._results.columns import ALPHA, by_pvalue, contrast_labels, inference_columns
from spide_scverse._results.leak_doubt import leak_columns
from spide_scverse._results.one_bandwidth import tested_index_types
from spide_scverse._results.posterior import Posterior
from spide_scverse._results.spill import spill_in_responses
from spide_scverse._stats.fdr import benjamini_hochberg

# Pseudobulks are means over many cells, so their own tails add nothing.
TAIL_DF = 1e6


def celltype_table(fit: Fit, options: Options) -> pd.DataFrame:
    genes, tested = fit.genes, tested_index_types(fit, options)[fit.genes.index]
    names = ["gene", "index", "reported", "background", "mean_count", "detected", "leaked_share"]
    rows = pd.DataFrame({name: getattr(genes, name) for name in names})
    rows = rows.assign(shown_mean=fit.shown_mean, type_share=fit.type_share)[tested]
    rows["n_samples"] = fit.measured_patients(np.ones(len(fit.units), bool))[tested].astype(int)
    shown = ["n_samples", "detected", "shown_mean", *["type_share"] * bool(fit.has_spots), "index"]
    table = _table(fit, fit.celltype, rows, shown, spill_in_responses(fit)).rename(columns={"shown_mean": "mean_count"})
    table.insert(1, "index_type", labelled(table.pop("index").to_numpy(), fit.index_names))
    return table


def overall_table(fit: Fit) -> pd.DataFrame:
    names = ["gene", "reported", "background", "mean_count", "leaked_share"]
    genes = pd.DataFrame({name: getattr(fit.genes, name) for name in names})[
        ~fit.is_mostly_leaked & fit.index_reported[fit.genes.index]
    ]
    grouped = genes.groupby("gene")
    rows = (
        grouped[["reported", "background"]].any().join(grouped[["mean_count", "leaked_share"]].mean()).assign(index=0)
    )
    return _table(
        fit, fit.overall, rows.assign(gene=rows.index, n_types=grouped.size()), ["n_types"], 0 * fit.overall.estimate
    )


def _table(fit: Fit, responses: Estimates, rows: pd.DataFrame, shown: list[str], spilled: Array) -> pd.DataFrame:
    """`rows` is indexed by position in `responses`, whose shape the `spilled` variances have."""
    tables = []
    for contrast in range(1, len(fit.contrasts)):
        own = rows[np.isfinite(responses.estimate[rows.index, contrast - 1])]
        found = each_field(responses, itemgetter((own.index, contrast - 1)))
        found = each_field(found, np.float64)
        columns = _tested(fit, found, own, fit.contrasts["scale"].iloc[contrast], spilled[own.index, contrast - 1])
        named = {
            "gene": labelled(own["gene"].to_numpy(), fit.gene_names),
            "contrast": contrast_labels(fit, contrast, len(own)),
        }
        tables.append(pd.DataFrame(named | columns, own.index).join(own[shown])[own["reported"]])
    return by_pvalue(tables)


def _tested(fit: Fit, found: Estimates, rows: pd.DataFrame, scale: float, spilled: Array) -> dict[str, Any]:
    index = rows["index"].to_numpy(int)
    about = {name: rows[name].to_numpy() for name in ("gene", "mean_count", "background")}
    constant = {"niche_type": 0 * index, "tile_variance": 0.0 * index, "tail_df": np.full(len(index), TAIL_DF)}
    posterior = Posterior.learn(fit, found, about | constant | {"index_type": index}, spilled)
    pvalue, (error, half_width) = posterior.pvalue(), posterior.errors(slice(None), np.full(len(index), ALPHA))
    estimate, qvalue = found.estimate / scale, benjamini_hochberg(np.where(rows["reported"], pvalue, np.nan))
    columns = inference_columns(
        estimate, error / scale, half_width / scale, found.df, pvalue, qvalue, log2fc=estimate / np.log(2)
    )
    return columns | leak_columns(fit, found, rows["leaked_share"].to_numpy(), scale)
