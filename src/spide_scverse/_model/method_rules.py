"""What the rest of the package needs to know of each `method`. Its arithmetic is in `_fit/methods`."""

from dataclasses import dataclass

# Testing with fewer took the share of false calls on real counts from 0.05 to 0.11.
MIN_SANDWICH_DF = 2


@dataclass(frozen=True)
class Method:
    estimator: str  # a key of `ESTIMATORS`
    min_df: int = MIN_SANDWICH_DF  # with fewer, an estimate is not tested
    is_moderated: bool = False  # variances borrow strength across triplets
    arguments: tuple[str, ...] = ()  # the settings that this method alone takes
    compares_within_patients: bool = True
    caution: str | None = None  # for the summary


METHODS = {
    "moderated": Method("tiled", is_moderated=True),
    "sandwich": Method("tiled"),
    "two_stage": Method("two_stage", min_df=1, arguments=("stage1",)),
    "mixed": Method(
        "mixed",
        min_df=1,
        arguments=("random", "df_method", "ridge"),
        compares_within_patients=False,
        caution="method='mixed' takes cells for independent. Check it with `tl.calibrate` before you trust a call.",
    ),
}
