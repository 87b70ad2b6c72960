"""From the record's variances to what the true ones could be."""

from collections.abc import Mapping

import numpy as np

from spide_scverse._arrays import Array
from spide_scverse._model.record import Estimates, Fit
from spide_scverse._stats.centring import centre_variance
from spide_scverse._stats.moderation import Triplets, VariancePosterior

# Identical patients leave a sandwich of zero.
MIN_SANDWICH_OVER_MODEL = 1e-6


def learn_posterior(
    fit: Fit, found: Estimates, rows: Mapping[str, Array], unseen_variance: Array | float = 0
) -> VariancePosterior:
    """For some tested estimates. `rows` has the other fields of `Triplets`.

    All patients share the error of centring, and any `unseen_variance`, so the sandwich cannot see them.
    """
    model = found.model_variance.astype(float)
    sandwich = np.maximum(found.variance, MIN_SANDWICH_OVER_MODEL * model)
    pair = rows["index_type"] * len(fit.niches) + rows["niche_type"]
    unseen = unseen_variance + centre_variance(np.maximum(model, sandwich), pair, rows["background"], fit.centring)
    triplets = Triplets(model + unseen, sandwich + unseen, found.df.astype(float), **rows)
    return VariancePosterior.learn(triplets, fit.rules.is_moderated)
