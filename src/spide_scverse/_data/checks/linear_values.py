"""Checks that intensities are as they were measured."""

import numpy as np

from spide_scverse._cells.survey import libraries
from spide_scverse._data.counts import CountReader
from spide_scverse._data.intensities import Channels

# Totals whose range is below this share of one channel's SD were made equal.
SAME_TOTALS = 1e-3
UNDO = (
    "`np.expm1(X)` undoes log1p, and `np.sinh(X)` undoes arcsinh, whatever the cofactor was. Values that were scaled, "
    "clipped or normalised must be read again from the original files."
)


def transformed(values: CountReader, channels: Channels, noted_as_logged: bool) -> tuple[str, str] | None:
    """What was done to the values, and what to do if they are linear after all."""
    if channels.smallest < 0:
        return "negative values, as scaled data does", "If a background was subtracted, use `X.clip(0)`."
    if noted_as_logged and channels.could_be_logged:
        return "logged values, according to uns['log1p']", "If they have been restored since, delete that entry."
    if channels.look_logged:
        found = f"values that look logged: they end at {channels.largest.max():.3g}, and have no long upper tail"
        return found, "If they are linear all the same, multiply them by 1000, which changes no result."
    totals = libraries(values, np.ones(values.shape[1], bool))
    sd = np.sqrt((channels.powers[1] - channels.powers[0] ** 2).clip(0).max())
    if (totals > 0).sum() > 1 and np.ptp(totals[totals > 0]) < SAME_TOTALS * sd:
        return "values that were normalised to the same total in each cell", ""
    return None
