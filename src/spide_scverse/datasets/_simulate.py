from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from spide_scverse._arrays import Array, group_codes, group_means, members
from spide_scverse._arrays import shares as row_shares
from spide_scverse._cells.kernel import section_niches
from spide_scverse._data.checks.arguments import check_positive, check_share, check_whole
from spide_scverse._messages import require_known
from spide_scverse._model.settings import Measure
from spide_scverse.datasets._platforms import deconvolve, draw_spots, intensities, shown_in_spots
from spide_scverse.datasets._spots import draw_regions
from spide_scverse.datasets._tissue import DesignName, draw_cells, draw_sections, lay_out, leak, smooth_fields


def simulate(
    *,
    n_samples: int = 12,
    n_cells: int = 1500,
    n_types: int = 5,
    n_genes: int = 200,
    n_sections: int = 1,
    design: DesignName = "two_groups",
    spots: bool = False,
    measure: Measure = "counts",
    sigma: float | None = None,
    n_pooled: int = 20,
    n_condition: int = 20,
    triplets: pd.DataFrame | None = None,
    effect: float | Sequence[float] = 0.3,
    one_sided: float = 0.5,
    mean_count: float | None = None,
    patient_shift: float = 0,
    flat_response: float = 0,
    composition: float = 0,
    spatial_field: float = 0,
    slope_variation: float = 0,
    leakage: float = 0,
    far_leakage: float = 0,
    leakage_variation: float = 0,
    treated_leakage: float = 1,
    unseen: float = 0,
    markers: float = 2,
    covariate_effect: float = 0,
    subtype_effect: float = 0,
    reference_error: float = 0.3,
    n_regions: int = 2,
    field_range: float = 200,
    rng: int | np.random.Generator | None = None,
) -> AnnData:
    """Simulate a cohort with known niche effects. Every nuisance is off by default.

    Parameters
    ----------
    n_samples, n_cells, n_types, n_genes, n_sections
        Patients; the mean cells per section; cell types; genes; sections per patient and condition.
    design
        What `obs["condition"]` holds: `"two_groups"` (control, treated), `"three_groups"` (and combined),
        `"continuous"` (0 to 2), `"paired"` (before and after in each patient), or `"paired_groups"` (the same, with
        patients in an `obs["group"]` of control or treated, and effects after treatment only). `"regions"` draws
        no cohort but `n_sections` grids of spots, 100 µm apart, from the spatial mixed model of `tl.regions`. It uses
        `n_cells`, `n_genes`, `n_condition` (the genes that differ in each region), `effect`, `mean_count`,
        `spatial_field` (the field's SD), `n_regions` and `field_range`.
    spots
        Draw Visium-like spots, 100 µm apart, that each mix about 10 cells. `n_cells` then counts spots, and the shares
        that leak land in the spots around. A gene that responds in a type has about a quarter of its counts there, or
        more.
    measure
        `"intensity"` gives protein-like values: fractions over a background, with a unit for each channel in
        `var["gain"]`. Try it with `n_genes=40`.
    sigma
        The bandwidth at which genes respond, in µm: by default 30, or 150 for spots.
    n_pooled, n_condition
        Triplets with the same slope in all patients, and with a slope that depends on each contrast.
    triplets
        In place of those random triplets: a `gene`, `index_type` and `niche_type` per row, to get both kinds of effect,
        upwards. Genes are named `gene_0`, `gene_1`, ..., and types `type_0`, `type_1`, ....
    effect
        Their size or sizes, as a log fold change per within-section SD of the log1p niche. Signs are random.
    one_sided
        The share of the condition's effects that leave the reference without a slope, and so are pooled effects too.
        The others are centred on the cohort's mean.
    mean_count
        The typical gene's mean count per cell: by default 0.6, or 10 ions or photons for intensities.
    patient_shift
        The SD of each patient's log expression, per gene and type. Try 0.3.
    flat_response
        The SD of a response to the condition that ignores the niche, in a tenth of genes. Try 0.7.
    composition
        The SD of a link between expression and a section's mean niche in a twentieth of triplets, and of the
        condition's effect on each type's log abundance. Try 0.4.
    spatial_field
        The typical SD of smooth fields in log expression, some of a gene's own and some shared. Try 0.2.
    slope_variation
        The typical SD of slopes between patients, and half of that between one patient's conditions. Try 0.05.
    leakage, far_leakage
        The shares of each cell's transcripts that go to its nearest neighbours, and to cells about 30 µm off, as
        processes carry them. Try 0.1 for each.
    leakage_variation, treated_leakage
        The SD of the logarithms of those shares between types, and a factor on them in the treated patients (those
        above the mean of the first contrast). Try 0.5 and 2.
    unseen
        The share of cells that are left out after they have leaked, as if they lay out of plane. Try 0.25.
    markers
        How much higher, in natural logs, a type expresses its markers, which are a sixth of the genes in all.
    covariate_effect
        The SD of the effects of `age` and `slide` on a tenth of slopes, and of `area` on a tenth of genes. Age differs
        between the arms, and area follows the first type's niche. Try 0.2.
    subtype_effect
        The SD of the difference between the two levels of `subtype`, whose mix follows the first type's niche, in a
        tenth of genes. Try 1.
    reference_error
        For spots: the SD of the error in the log profiles from which their weights are deconvolved.
    n_regions, field_range
        For `"regions"`: their number, and the field's κ in µm.
    rng
        A seed or a generator.

    Returns
    -------
    Sparse counts; `obs` with `cell_type`, `patient`, `section`, `condition`, `age`, `slide`, `area` and `subtype`;
    `obsm["spatial"]` in µm; and `uns["truth"]`, with a row per effect that is not zero: `gene`, `index_type`,
    `niche_type`, `test`, `contrast`, `estimate` and `estimate_per_sd`, as in `get.results`. For `"regions"`, `obs`
    has `section` and `region`, and the truth `gene`, `region`, `contrast` and `estimate`. Spots have no
    `cell_type`, `area` or `subtype`, but deconvolved weights in `obsm["proportions"]`, and their cells' real shares in
    `obsm["true_proportions"]`.

    Examples
    --------
    >>> cohort = spide.datasets.simulate(n_samples=6, n_cells=500, slope_variation=0.05, leakage=0.1, rng=0)
    >>> visium = spide.datasets.simulate(spots=True, n_samples=6, n_cells=400, rng=0)
    >>> proteins = spide.datasets.simulate(measure="intensity", n_samples=6, n_cells=500, n_genes=40, rng=0)
    """
    require_known([measure], get_args(Measure), "measure", "the measures")
    if spots + (measure == "intensity") + (design == "regions") > 1:
        raise ValueError("Choose one of spots=True, measure='intensity' and design='regions'.")
    sigma = (150 if spots else 30) if sigma is None else sigma
    mean_count = (0.6 if measure == "counts" else 10) if mean_count is None else mean_count
    check_whole(2, n_samples=n_samples, n_types=n_types, n_regions=n_regions)
    check_whole(1, n_cells=n_cells, n_genes=n_genes, n_sections=n_sections)
    check_positive(sigma=sigma, mean_count=mean_count, field_range=field_range)
    check_share(leakage=leakage, far_leakage=far_leakage, unseen=unseen)
    require_known([design], get_args(DesignName), "design", "the designs")
    rng = np.random.default_rng(rng)
    if design == "regions":
        effects = rng.choice(np.ravel(effect), (n_regions - 1, n_genes)) * rng.choice([-1, 1], (n_regions - 1, n_genes))
        effects *= rng.random(effects.shape).argsort(1) < n_condition
        return draw_regions(rng, (n_sections, n_cells, n_genes), effects, mean_count, spatial_field, field_range)
    sections, contrasts = draw_sections(rng, design, n_samples, n_sections)
    dose = np.column_stack([values - values.mean() for values in contrasts.values()])
    patient, unit = (
        group_codes(*(pd.factorize(sections[name])[0] for name in names))
        for names in (["patient"], ["patient", "condition"])
    )

    abundance = -1.2 * np.linspace(0, 1, n_types) + rng.normal(0, 0.4, (n_samples, n_types))[patient]
    abundance += dose @ rng.normal(0, composition, (len(contrasts), n_types))
    # The cells of one type in one spot are drawn as one cell, and added up at the end.
    grids = [draw_spots(rng, n_cells, logs) for logs in abundance] if spots else []
    tissue = [grid.parts for grid in grids] or [draw_cells(rng, n_cells, logs) for logs in abundance]
    section = np.repeat(np.arange(len(sections)), [len(xy) for xy, _ in tissue])
    cell_type = np.concatenate([types for _, types in tissue])
    densities = [
        100 * row_shares(section_niches(grid.xy, grid.proportions, sigma, "none"))[grid.spot] for grid in grids
    ] or [section_niches(xy, np.eye(n_types)[types], sigma, "diggle") for xy, types in tissue]
    niche = np.log1p(np.vstack(densities))
    stratum = section * n_types + cell_type
    level = group_means(stratum, niche)[stratum]
    sd = np.sqrt(
        [((niche - level)[rows] ** 2).sum(0) / max(len(rows), 1) for rows in members(cell_type, n_types)]
    ).clip(0.02)
    z, level = (niche - level) / sd[cell_type], level - group_means(cell_type, niche)[cell_type]
    area = 0.5 * z[:, 0] + rng.standard_normal(len(z))
    subtype = z[:, 0] + rng.logistic(size=len(z)) > 0

    def some(share: float, size: float, *shape: int) -> Array:
        return rng.normal(0, size, shape) * (rng.random(shape) < share)

    per_gene, per_triplet = (n_types, n_genes), (n_types, n_types, n_genes)
    names, genes = np.array([f"type_{k}" for k in range(n_types)]), np.array([f"gene_{g}" for g in range(n_genes)])
    if triplets is None:
        planted = _plant(rng, [n_pooled] + [n_condition] * len(contrasts), np.ravel(effect), n_types, n_genes)
    else:
        planted = np.zeros((1 + len(contrasts), *per_triplet))
        index, source, gene = _locate(triplets, names, genes)
        planted[:, index, source, gene] = rng.choice(np.ravel(effect), len(triplets))
    mean_dose = [values.mean() for values in contrasts.values()]
    planted[0] += np.tensordot(mean_dose, planted[1:], 1) * (rng.random(per_triplet) < one_sided)
    base = np.log(mean_count) + rng.normal(0, 1, n_genes) + rng.normal(0, 0.5, per_gene)
    base += markers * (rng.integers(6 * n_types, size=n_genes) == np.arange(n_types)[:, None])
    if spots:
        base = shown_in_spots(base, abundance.mean(0), planted.any((0, 2)))
    dispersion = rng.lognormal(-1, 0.5, n_genes)
    flat, confound = some(0.1, flat_response, len(contrasts), *per_gene), some(0.05, composition, *per_triplet)
    by_area, by_subtype = some(0.1, covariate_effect, *per_gene), some(0.1, subtype_effect, *per_gene)
    covariates = np.column_stack([sections["age"] / 8, pd.get_dummies(sections["slide"], dtype=float)])
    by_covariate = some(0.1, covariate_effect, covariates.shape[1], *per_triplet)
    slope_sd = slope_variation * rng.lognormal(-0.7, 0.83, per_triplet)
    field_sd = (spatial_field * rng.lognormal(-0.5, 0.5, (2, n_genes))).astype(np.float32)
    programmes = some(0.1, 1.5 * spatial_field, 6, n_genes)

    shares = np.array([[leakage], [far_leakage]]) * np.ones(n_types)
    if leakage_variation:
        shares *= rng.lognormal(0, leakage_variation, shares.shape)
    gains = rng.lognormal(-2, 2, n_genes) if measure == "intensity" else None
    blocks, rows_of = [], members(section)
    for number, (xy, types) in enumerate(tissue):
        if number == 0 or patient[number] != patient[number - 1]:
            own_level, own_slopes = rng.normal(0, patient_shift, per_gene), rng.normal(0, slope_sd)
        if number == 0 or unit[number] != unit[number - 1]:
            unit_slopes = own_slopes + rng.normal(0, slope_sd / 2) * design.startswith("paired")
        slopes = unit_slopes + np.tensordot([1, *dose[number]], planted, 1)
        slopes += np.tensordot(covariates[number] - covariates.mean(0), by_covariate, 1)
        log_mean = (base + own_level + np.tensordot(dose[number], flat, 1))[types] + rng.normal(0, 0.4, (len(xy), 1))
        for k, of_type in enumerate(members(types)):
            rows = rows_of[number][of_type]
            columns = np.column_stack([z[rows], level[rows], area[rows], subtype[rows] - 0.5])
            log_mean[of_type] += columns @ np.vstack([slopes[k], confound[k], by_area[k], by_subtype[k]])
        if spatial_field:
            log_mean += smooth_fields(rng, xy, len(programmes), 140) @ programmes
            log_mean += sum(
                size * smooth_fields(rng, xy, n_genes, scale) for size, scale in zip(field_sd, (90, 260), strict=True)
            )
        mean, leaking = np.exp(log_mean.clip(max=9)), shares * (treated_leakage if dose[number, 0] > 0 else 1)
        if spots:
            mean = grids[number].add_up(rng, mean, dispersion, leaking.sum(0)) * rng.lognormal(
                0, 0.3, (len(grids[number].xy), 1)
            )
        else:
            mean *= rng.gamma(1 / dispersion, dispersion, mean.shape)
            mean = leak(xy, mean, leaking[:, types]) if shares.any() else mean
        blocks.append(
            sparse.csr_matrix(rng.poisson(mean).astype(np.int32) if gains is None else intensities(rng, mean, gains))
        )

    places = [grid.xy for grid in grids] or [xy for xy, _ in tissue]
    obs = sections.loc[sections.index.repeat([len(xy) for xy in places])]
    if not spots:
        obs = obs.assign(
            cell_type=pd.Categorical.from_codes(cell_type, pd.Index(names)).remove_unused_categories(),
            area=100 + 15 * area,
            subtype=np.where(subtype, "b", "a"),
        )
    labels = obs.columns.difference(obs.select_dtypes(["number", "category"]).columns)
    obs = obs.assign(**{name: pd.Categorical(obs[name], obs[name].unique()) for name in labels})
    adata = AnnData(
        sparse.vstack(blocks, format="csr"),
        obs=obs.set_axis([f"{'spot' if spots else 'cell'}_{number}" for number in range(len(obs))]),
        var=pd.DataFrame({} if gains is None else {"gain": gains}, genes),
        obsm={"spatial": lay_out(places)},
        uns={"truth": _truth(planted, sd, list(contrasts), names, genes)},
    )
    if spots:
        reference = np.exp(base + rng.normal(0, reference_error, per_gene))
        weights = {
            "proportions": [deconvolve(counts, reference) for counts in blocks],
            "true_proportions": [grid.proportions for grid in grids],
        }
        adata.obsm.update({key: pd.DataFrame(np.vstack(rows), adata.obs_names, names) for key, rows in weights.items()})
    return adata[rng.random(adata.n_obs) >= unseen].copy() if unseen else adata


def _plant(rng: np.random.Generator, numbers: list[int], sizes: Array, n_types: int, n_genes: int) -> Array:
    """Slopes (1 + contrasts, index types, niche types, genes), each on a triplet of its own."""
    planted = np.zeros((len(numbers), n_types, n_types, n_genes))
    candidates = np.flatnonzero(np.broadcast_to(~np.eye(n_types, dtype=bool)[..., None], planted.shape[1:]))
    if sum(numbers) > len(candidates):
        raise ValueError(
            f"There are {len(candidates)} triplets for {sum(numbers)} effects. Lower `n_pooled` or `n_condition`."
        )
    triplets = rng.choice(candidates, sum(numbers), replace=False)
    effects = rng.choice(sizes, len(triplets)) * rng.choice([-1, 1], len(triplets))
    planted.reshape(len(numbers), -1)[np.repeat(np.arange(len(numbers)), numbers), triplets] = effects
    return planted


def _locate(triplets: pd.DataFrame, types: Array, genes: Array) -> Iterator[Array]:
    for column, names in {"index_type": types, "niche_type": types, "gene": genes}.items():
        require_known(triplets[column], names, "triplets", f"the simulated names for {column!r}")
        yield pd.Index(names).get_indexer(triplets[column])


def _truth(planted: Array, sd: Array, contrasts: list[str], types: Array, genes: Array) -> pd.DataFrame:
    contrast, index, niche, gene = np.nonzero(planted)
    labels = {
        "gene": genes[gene],
        "index_type": types[index],
        "niche_type": types[niche],
        "test": np.where(contrast, "condition", "pooled"),
        "contrast": np.array(["pooled", *contrasts])[contrast],
    }
    per_sd = planted[contrast, index, niche, gene]
    return pd.DataFrame(labels).astype("category").assign(estimate=per_sd / sd[index, niche], estimate_per_sd=per_sd)
