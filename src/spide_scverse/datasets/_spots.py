"""Sections of spots with regions, drawn from the spatial mixed model."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import fft, sparse

from spide_scverse._arrays import Array, chunks
from spide_scverse.datasets._tissue import lay_out, smooth_fields

SPOT_SPACING_UM = 100
FIELD_ELEMENTS = 2**22


def draw_regions(
    rng: np.random.Generator,
    shape: tuple[int, int, int],
    effects: Array,
    mean_count: float,
    field_sd: float,
    field_range: float,
) -> AnnData:
    """`shape` is (sections, spots in each, genes); `effects` (regions - 1, genes) are relative to the first region."""
    (n_sections, n_spots, n_genes), n_regions = shape, len(effects) + 1
    side = int(np.ceil(np.sqrt(n_spots)))
    xy = np.indices((side, side), float).reshape(2, -1).T[:n_spots] * SPOT_SPACING_UM
    base, dispersion = np.log(mean_count) + rng.normal(0, 1, n_genes), rng.lognormal(-1, 0.5, n_genes)
    by_region, regions, blocks = np.vstack([np.zeros(n_genes), effects]), [], []
    for _ in range(n_sections):
        rank = smooth_fields(rng, xy, 1, 0.3 * side * SPOT_SPACING_UM)[:, 0].argsort().argsort()
        regions.append(rank * n_regions // n_spots)
        size, columns = rng.normal(0, 0.4, (n_spots, 1)), []
        for genes in chunks(n_genes, FIELD_ELEMENTS // (4 * side**2)):
            log_mean = base[genes] + size + by_region[regions[-1], genes]
            if field_sd:
                fields = _exponential_fields(rng, side, log_mean.shape[1], field_range / SPOT_SPACING_UM)
                log_mean += field_sd * fields[:n_spots] - field_sd**2 / 2
            noise = rng.gamma(1 / dispersion[genes], dispersion[genes], log_mean.shape)
            columns.append(sparse.csr_matrix(rng.poisson(np.exp(log_mean.clip(max=9)) * noise).astype(np.int32)))
        blocks.append(sparse.hstack(columns, format="csr"))

    names = np.array([f"region_{r}" for r in range(n_regions)])
    genes_named = np.array([f"gene_{g}" for g in range(n_genes)])
    labels = {
        "section": np.repeat([f"S{s}" for s in range(n_sections)], n_spots),
        "region": names[np.concatenate(regions)],
    }
    region, gene = np.nonzero(by_region)
    truth = {
        "gene": genes_named[gene],
        "region": names[region],
        "contrast": [f"{r} - {names[0]}" for r in names[region]],
    }
    return AnnData(
        sparse.vstack(blocks, format="csr"),
        obs=pd.DataFrame(labels, [f"spot_{number}" for number in range(n_sections * n_spots)], dtype="category"),
        var=pd.DataFrame(index=genes_named),
        obsm={"spatial": lay_out([xy] * n_sections)},
        uns={"truth": pd.DataFrame(truth, dtype="category").assign(estimate=by_region[region, gene])},
    )


def _exponential_fields(rng: np.random.Generator, side: int, n_fields: int, steps: float) -> Array:
    """Fields (side², fields) on a grid with covariance exp(-d / steps), by embedding it in a torus."""
    lag = np.minimum(np.arange(2 * side), np.arange(2 * side, 0, -1))
    spectrum = fft.rfft2(np.exp(-np.hypot(lag[:, None], lag) / steps)).real.clip(0).astype(np.float32)
    noise = rng.standard_normal((n_fields, 2 * side, 2 * side), np.float32)
    return fft.irfft2(fft.rfft2(noise) * np.sqrt(spectrum))[:, :side, :side].reshape(n_fields, -1).T
