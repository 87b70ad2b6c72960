"""The tests of the flat responses."""

from typing import Any

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, labelled
from spide_scverse._fit.cohort import Options
from spide_scverse._fit.leak_flags import SUSPECT_SHARE
from spide_scverse._fit.record import Fit, Responses
from spide_scverse._fit.tables import ALPHA, by_pvalue, contrast_labels
from spide_scverse._fit.testing import tested_index_types
from spide_scverse._stats.centring import centre_variance
from spide_scverse._stats.combining import signed_statistic
from spide_scverse._stats.fdr import benjamini_hochberg
from spide_scverse._stats.moderation import Triplets, VariancePosterior

# Levels are means over many cells, so their own tails add nothing.
TAIL_DF = 1e6


def celltype_table(fit: Fit, options: Options) -> pd.DataFrame:
    genes, tested = fit.genes, tested_index_types(fit, options)[fit.genes.index]
    names = ["gene", "index", "reported", "background", "mean_count", "detected"]
    rows = pd.DataFrame({name: getattr(genes, name) for name in names})[tested]
    rows["n_samples"] = fit.measured_patients(np.ones(len(fit.units), bool))[tested].astype(int)
    table = _table(fit, fit.celltype, rows, ["n_samples", "detected", "mean_count", "index"])
    table.insert(1, "index_type", labelled(table.pop("index").to_numpy(), fit.index_names))
    return table


def overall_table(fit: Fit) -> pd.DataFrame:
    genes = pd.DataFrame({name: getattr(fit.genes, name) for name in ("gene", "reported", "background", "mean_count")})
    grouped = genes.groupby("gene")
    rows = grouped[["reported", "background"]].any().assign(mean_count=grouped["mean_count"].mean(), index=0)
    return _table(fit, fit.overall, rows.assign(gene=rows.index, n_types=grouped.size()), ["n_types"])


def _table(fit: Fit, responses: Responses, rows: pd.DataFrame, shown: list[str]) -> pd.DataFrame:
    """`rows` is indexed by position in `responses`."""
    tables = []
    for contrast in range(1, len(fit.contrasts)):
        own = rows[np.isfinite(responses.estimate[rows.index, contrast - 1])]
        found = Responses(*(values[own.index, contrast - 1].astype(float) for values in vars(responses).values()))
        columns = _tested(fit, found, own, fit.contrasts["scale"].iloc[contrast])
        named = {
            "gene": labelled(own["gene"].to_numpy(), fit.gene_names),
            "contrast": contrast_labels(fit, contrast, len(own)),
        }
        tables.append(pd.DataFrame(named | columns, own.index).join(own[shown])[own["reported"]])
    return by_pvalue(tables)


def _tested(fit: Fit, found: Responses, rows: pd.DataFrame, scale: float) -> dict[str, Any]:
    index, background = rows["index"].to_numpy(int), rows["background"].to_numpy()
    variance = np.maximum(found.variance, 1e-6 * found.model_variance)
    unseen = centre_variance(np.maximum(found.model_variance, variance), index, background, fit.centring)
    triplets = Triplets(
        model_variance=found.model_variance + unseen,
        sandwich_variance=variance + unseen,
        df=found.df,
        gene=rows["gene"].to_numpy(int),
        index_type=index,
        niche_type=np.zeros_like(index),
        mean_count=rows["mean_count"].to_numpy(),
        tile_variance=np.zeros(len(index)),
        tail_df=np.full(len(index), TAIL_DF),
        background=background,
    )
    posterior = VariancePosterior.learn(triplets, fit.method == "moderated")
    pvalue, (error, half_width) = posterior.pvalue(found.estimate), posterior.errors(np.full(len(index), ALPHA))
    reported: Array = np.where(rows["reported"], pvalue, np.nan)
    return {
        "estimate": found.estimate / scale,
        "se": error / scale,
        "ci_low": (found.estimate - half_width) / scale,
        "ci_high": (found.estimate + half_width) / scale,
        "log2fc": found.estimate / scale / np.log(2),
        "stat": signed_statistic(pvalue, found.estimate),
        "df": found.df,
        "pvalue": pvalue,
        "qvalue": benjamini_hochberg(reported),
        "leak_suspect": np.abs(found.leaked) > SUSPECT_SHARE * np.abs(found.estimate),
    }
