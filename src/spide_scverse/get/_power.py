from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd

from spide_scverse._arrays import Array, middle
from spide_scverse._data.checks.arguments import check_positive, check_share, choose_test, one_bandwidth, seed_of
from spide_scverse._data.limits import UNITS, Limit
from spide_scverse._data.obs import Data, resolve_table, texts
from spide_scverse._data.patients import study_and_tissue
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented
from spide_scverse._messages import require_known
from spide_scverse._model import Fit
from spide_scverse._results.power import Effects, power_of
from spide_scverse._results.testing import run_tests

type Numbers = float | Sequence[float]
MULTIPLES = np.array([1, 1.5, 2, 3, 4, 6, 8])
ROWS = Limit(5_000, "combinations of sizes", "Power changes smoothly: ask for fewer.")


@documented(after="tl.test")
def power(
    data: Data,
    *,
    n_samples: int | Sequence[int] | None = None,
    log2fc: Numbers = (0.25, 0.5, 1),
    n_sections: Numbers | None = None,
    n_cells: Numbers | None = None,
    fdr: float = 0.05,
    prevalence: float = 0.01,
    one_sided: float = 0.5,
    test: str | None = None,
    contrast: str | None = None,
    index: str | Sequence[str] | None = None,
    niche: str | Sequence[str] | None = None,
    sigma: float | None = None,
    rng: int | np.random.Generator | None = 0,
    table_key: str | None = None,
    key: str = "spide",
) -> pd.DataFrame:
    """The share of true effects that a study of another size would call, with this one as its pilot.

    That study has the pilot's design, panel and tissue, with its arms in the same proportions. Only the pilot's
    variances are used, so it need not have made a call.

    Parameters
    ----------
    n_samples
        The patients in all arms together, so 16 for 8 against 8. By default from the pilot's number to 8 times that.
    log2fc
        The true size of the effects, as in `get.results`.
    n_sections, n_cells
        The sections of each patient under each condition, and the cells or spots in each; by default the pilot's means.
    prevalence
        The share of the tested triplets that have such an effect. The more there are, the easier each is to call.
    one_sided
        The share of the condition's effects that leave the reference arm without a slope. The pooled test helps to
        find those.
    index, niche
        The index types and the niches that the effects are in; all by default.
    sigma
        The bandwidth at which the effects act; by default the middle one. The study tests all those of the pilot.

    Returns
    -------
    A row for each combination of `n_samples`, `n_sections`, `n_cells` and `log2fc`, with the `contrast` and the
    `power`. That is a mean over the triplets that the pilot tested.

    Examples
    --------
    >>> table = spide.get.power(adata, n_samples=[16, 32], log2fc=[0.25, 0.5])
    >>> cores = spide.get.power(adata, n_samples=16, n_sections=[1, 2, 4], log2fc=0.5, index="T cell")
    """
    adata = resolve_table(data, table_key)
    results, fit = store.read_results(adata, key), store.read_fit(adata, key)
    store.check_not_outdated(adata, key)
    check_share(fdr=fdr, prevalence=prevalence, one_sided=one_sided)
    check_positive(fdr=fdr, prevalence=prevalence)
    number = _contrast(fit, test, contrast)
    bandwidth = middle(fit.sigmas.tolist()) if sigma is None else one_bandwidth(sigma, fit.sigmas)
    among = _chosen("index", index, fit.index_names)[fit.genes.index, None] & _chosen("niche", niche, fit.niche_names)

    patients = fit.units["sample"][fit.type_cells.any(0)].nunique()
    study, sections, cells = study_and_tissue(adata, key)
    usual = np.minimum(patients * MULTIPLES, UNITS.most).round()
    grid = {
        "n_samples": _numbers("n_samples", usual if n_samples is None else n_samples),
        "n_sections": _numbers("n_sections", sections if n_sections is None else n_sections),
        "n_cells": _numbers("n_cells", cells if n_cells is None else n_cells),
        "log2fc": _numbers("log2fc", log2fc, signed=True),
    }
    if (grid["n_samples"] % 1).any() or not 2 <= grid["n_samples"].min() <= grid["n_samples"].max() <= 1e6:
        raise ValueError("`n_samples` counts the patients of all arms: give whole numbers from 2 to a million.")
    ROWS.check(np.prod([len(values) for values in grid.values()], dtype=float), "This table")

    *of_study, sizes = grid.values()
    studies = [(n / patients, s * c / (sections * cells)) for n, s, c in product(*of_study)]
    tests = run_tests(fit, results.options, known=results.pvalues)
    effects = Effects(abs(sizes), among, prevalence, one_sided, fdr)
    found = power_of(fit, study, tests, number, bandwidth, effects, studies, seed_of(rng))
    table = pd.DataFrame(product(*grid.values()), columns=list(grid)).astype({"n_samples": int})
    return table.assign(contrast=fit.contrast_names[number], power=found.ravel())


def _contrast(fit: Fit, test: str | None, contrast: str | None) -> int:
    names = fit.contrast_names
    if test is not None or contrast is None:
        test = choose_test(test, fit.contrasts["test"].unique().tolist())
        names = fit.contrasts["contrast"][fit.contrasts["test"] == test].tolist()
    require_known([contrast or names[0]], names, "contrast", "the contrasts")
    return fit.contrast_names.index(contrast or names[0])


def _chosen(argument: str, given: str | Sequence[str] | None, names: list[str]) -> Array:
    require_known(texts(given) or [], names, argument, "those of the fit")
    return pd.Index(names).isin(texts(names if given is None else given) or [])


def _numbers(argument: str, given: Numbers | Array, signed: bool = False) -> Array:
    values = pd.unique(pd.to_numeric(np.ravel(given), errors="coerce").astype(float))
    if not len(values) or not np.isfinite(values).all() or not (signed or values.min() > 0):
        raise ValueError(f"`{argument}` must be one or more finite numbers{' above 0' * (not signed)}, not {given!r}.")
    return values
