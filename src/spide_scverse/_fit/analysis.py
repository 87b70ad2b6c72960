"""A stored analysis, read again for what needs its counts."""

from dataclasses import dataclass

import pandas as pd

from spide_scverse._arrays import Array
from spide_scverse._fit.cohort import Cohort, Options, Resources, Settings
from spide_scverse._fit.plan import Plan
from spide_scverse._fit.record import Fit
from spide_scverse._fit.testing import ContrastTest, run_tests


@dataclass(frozen=True)
class Analysis:
    cohort: Cohort
    plan: Plan
    settings: Settings
    resources: Resources
    options: Options

    def tests(self, fit: Fit) -> list[ContrastTest]:
        return run_tests(fit, list(range(len(fit.sigmas))), self.options, self.resources.n_jobs)

    def positions(self, fit: Fit) -> Array:
        """Where the gene of each of the fit's rows is now."""
        return pd.Index(self.cohort.genes).get_indexer(pd.Index(fit.gene_names))[fit.genes.gene]
