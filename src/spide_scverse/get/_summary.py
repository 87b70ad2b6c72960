from html import escape

import pandas as pd

from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented
from spide_scverse._results.overview import overview_notes, overview_table


class Summary(pd.DataFrame):
    """A DataFrame that shows `attrs["notes"]` above itself, and all its columns."""

    def __repr__(self) -> str:
        return "\n".join([*self.attrs["notes"], "", self.to_string(float_format="{:.2f}".format, sparsify=True)])

    def _repr_html_(self) -> str:
        notes = "<br>".join(escape(note) for note in self.attrs["notes"])
        return f"<p>{notes}</p>{self.to_html(float_format='{:.2f}'.format)}"


@documented(after="tl.test")
def summary(data: Data, *, table_key: str | None = None, key: str = "spide") -> pd.DataFrame:
    """The analysis on one screen.

    Returns
    -------
    From `uns[key]`, a row per contrast and index type, shown below the notes in its `attrs["notes"]`:

    - `n_cells`, `n_samples`, `n_reference`, `n_other`: the cells and patients that contribute, in all and in any arms.
    - `imbalanced`: an arm has fewer than 3 patients, or at most half as many as the other.
    - `share_tested`: of the triplets asked for.
    - `n_calls`, `n_suspect`: triplets with a q-value of at most 0.05, and those of them that leakage could explain.
    - `lambda`: at the bandwidth where it is furthest from 1.
    - `detectable_log2fc`: the `log2fc` that the median triplet would need to be called 4 times in 5.

    Examples
    --------
    >>> overview = spide.get.summary(adata)
    """
    adata = resolve_table(data, table_key)
    results, fit, info = store.read_results(adata, key), store.read_fit(adata, key), store.read_fit_info(adata, key)
    table = Summary(overview_table(fit, info, results))
    notes = store.read_niche_info(adata, key).notes + info.notes
    table.attrs["notes"] = list(overview_notes(fit, info, results, notes, store.read_calibrations(adata, key).values()))
    return table
