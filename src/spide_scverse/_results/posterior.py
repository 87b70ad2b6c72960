"""From the record's variances to what the true ones could be."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._model import Estimates, Fit
from spide_scverse._results.leak_doubt import doubted
from spide_scverse._stats.centring import centre_variance
from spide_scverse._stats.moderation import Triplets, VariancePosterior

# Identical patients leave a sandwich of zero.
MIN_SANDWICH_OVER_MODEL = 1e-6


@dataclass(frozen=True)
class Posterior:
    """Of some tested estimates."""

    variances: VariancePosterior
    estimate: Array
    tested: Array  # the estimate, or as much of it as is beyond doubt

    @classmethod
    def learn(
        cls,
        fit: Fit,
        found: Estimates,
        rows: Mapping[str, Array],
        unseen: Array | float = 0,
        explained: Array | float = 0,
    ) -> Self:
        """`rows` has the other fields of `Triplets`. A call must hold without the part that is `explained` otherwise.

        All patients share the errors of centring, of the correction and of any other `unseen` variance, so
        the sandwich cannot see them.
        """
        model, (tested, doubt) = found.model_variance.astype(float), doubted(found, rows["background"])
        tested = np.copysign((abs(tested) - np.abs(explained)).clip(0), tested)
        sandwich = np.maximum(found.variance, MIN_SANDWICH_OVER_MODEL * model)
        pair = rows["index_type"] * len(fit.niches) + rows["niche_type"]
        unseen = unseen + doubt + centre_variance(np.maximum(model, sandwich), pair, rows["background"], fit.centring)
        triplets = Triplets(model + unseen, sandwich + unseen, found.df.astype(float), **rows)
        return cls(VariancePosterior.learn(triplets, fit.rules.is_moderated), found.estimate, tested)

    def pvalue(self) -> Array:
        return self.variances.pvalue(self.tested)

    def errors(self, rows: Array | slice, alpha: Array) -> tuple[Array, Array]:
        """Standard errors, and the half-widths of intervals that leave out zero where the p-value is below alpha."""
        error, half_width = self.variances[rows].errors(alpha)
        return error, half_width + abs(self.estimate[rows] - self.tested[rows])
