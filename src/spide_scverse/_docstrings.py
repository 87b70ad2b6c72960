"""The descriptions of the parameters that many public functions have."""

import inspect
import re
from collections.abc import Callable
from typing import Any

SHARED = {
    "table_key": "The table of a SpatialData that has several.",
    "key": "The name of the analysis.",
    "ax": "The Axes to draw on; by default, those of a new figure.",
    "layer": "Where the counts are now, if they have moved since the fit.",
    "contrast": "The contrast, where there are several; by default the first.",
    "test": (
        '`"condition"` or `"pooled"`. By default the condition test, or the pooled test where there is no condition.'
    ),
    "fdr": "The q-value that makes a call.",
    "rng": "A seed or a generator.",
    "device": '`"cpu"`, `"cuda"`, a `torch.device`, or `"auto"` for the current GPU where torch can run on it.',
    "n_jobs": "Threads; by default, torch's number.",
    "client": "A `dask.distributed.Client` to run the blocks on. Its workers read lazy counts themselves.",
    "progress": "Whether to show a progress bar.",
    "sigma": "The bandwidth; by default, the one that `get.results` shows for the triplet.",
    "library_key": "The column of `obs` with the sections. None says that all the cells lie in one section.",
    "gene": "The gene.",
    "index": "The cell type that it is measured in.",
    "niche": 'The niche: a cell type, a gradient, or a ligand as in `"CXCL12 from Fibroblast"`.',
}
HEADING = "Parameters\n----------\n"


def documented[Function: Callable[..., Any]](
    after: str | None, reads_counts: bool = False
) -> Callable[[Function], Function]:
    """Describe the parameters that a docstring does not. `after` is the step that must have run on the data."""
    data = "An AnnData or a SpatialData" + f" on which `{after}` has run" * bool(after)
    shared = SHARED | {"data": data + ", with the same cells and counts" * reads_counts + "."}

    def complete(function: Function) -> Function:
        above, returns, below = (inspect.getdoc(function) or "").partition("Returns\n-------")
        summary, _, own = above.partition(HEADING)
        entries = {name: f"{name}\n    {text}\n" for name, text in shared.items()}
        for entry, names in re.findall(r"^((\w.*)\n(?: .*\n)+)", own, re.MULTILINE):
            entries |= dict.fromkeys(names.split(", "), entry)
        described = dict.fromkeys(entries.get(name, "") for name in inspect.signature(function).parameters)
        function.__doc__ = "".join([summary, HEADING, *described, "\n", returns, below])
        return function

    return complete
