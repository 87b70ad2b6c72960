"""The settings, the cohort and the records that the layers hand each other. Nothing here imports torch."""

from spide_scverse._model.cohort import Cohort, Contrast, Counts, Study
from spide_scverse._model.comparison import Comparison
from spide_scverse._model.method_rules import METHODS, MIN_SANDWICH_DF
from spide_scverse._model.niche import Niche, counted_types, names_of, of_kind
from spide_scverse._model.notes import Exclusion, Note
from spide_scverse._model.record import (
    MAX_LEAKED_SHARE,
    MAX_MODEL_VARIANCE,
    Estimates,
    Fit,
    GeneFits,
    IndexFits,
    Leakage,
    Slopes,
    Status,
    Triplet,
)
from spide_scverse._model.settings import (
    Combine,
    Compared,
    DfMethod,
    Measure,
    MethodName,
    Options,
    Procedure,
    Random,
    RegionMethod,
    Resources,
    Settings,
    Stage1,
)
from spide_scverse._model.steps import Answer, Calibration, FitInfo, Fitted, NicheInfo, Results, as_json
