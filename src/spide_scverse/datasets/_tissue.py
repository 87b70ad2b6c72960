"""Simulated study designs and tissue."""

from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from spide_scverse._arrays import Array

DesignName = Literal["two_groups", "three_groups", "continuous", "paired", "paired_groups", "regions"]
CELLS_PER_UM2 = 0.006
GAP_UM = 400
LEAK_NEIGHBOURS, LEAK_REACH_UM = 4, 30


def smooth_fields(rng: np.random.Generator, xy: Array, n_fields: int, scale: float) -> Array:
    """Independent random fields (cells, fields) with unit variance that lose their correlation over `2 * scale` µm."""
    position = xy / scale + rng.random(2)
    corner = position.astype(int)
    nodes = rng.standard_normal((*corner.max(0) + 2, n_fields), np.float32)
    along = np.stack(
        [np.cos(np.pi / 2 * (position - corner)), np.sin(np.pi / 2 * (position - corner))], dtype=np.float32
    )
    x, y = corner.T
    return np.asarray(sum(along[i, :, :1] * along[j, :, 1:] * nodes[x + i, y + j] for i, j in np.ndindex(2, 2)))


def draw_sections(
    rng: np.random.Generator, design: DesignName, n_samples: int, n_sections: int
) -> tuple[pd.DataFrame, dict[str, Array]]:
    """A row per section, and each contrast's value in each section."""
    sections = pd.DataFrame({"patient": [f"P{number:02}" for number in range(n_samples)]})
    second_half = np.arange(n_samples) >= n_samples // 2
    sections["age"] = (60 + 8 * rng.standard_normal(n_samples) + 8 * (second_half - 0.5)).round(1)
    sections["slide"] = [f"slide {'ABC'[number % 3]}" for number in rng.permutation(n_samples)]
    if design == "continuous":
        sections["condition"] = np.linspace(0, 2, n_samples)
    elif design == "three_groups":
        sections["condition"] = np.array(["control", "treated", "combined"])[np.arange(n_samples) * 3 // n_samples]
    elif design == "two_groups":
        sections["condition"] = np.where(second_half, "treated", "control")
    else:
        if design == "paired_groups":
            sections["group"] = np.where(second_half, "treated", "control")
        sections = sections.merge(pd.Series(["before", "after"], name="condition"), how="cross")
    sections = sections.loc[sections.index.repeat(n_sections)].reset_index(drop=True)
    sections["section"] = sections["patient"] + "-" + (sections.groupby("patient").cumcount() + 1).astype(str)

    condition = sections["condition"]
    if design == "continuous":
        contrasts = {"per unit of condition": condition}
    elif design == "paired_groups":
        name = "(after - before) in treated - (after - before) in control"
        contrasts = {name: (condition == "after") & (sections["group"] == "treated")}
    else:
        reference, *levels = condition.unique()
        contrasts = {f"{level} - {reference}": condition == level for level in levels}
    return sections, {name: values.to_numpy(float) for name, values in contrasts.items()}


def draw_cells(rng: np.random.Generator, n_cells: int, abundance: Array) -> tuple[Array, Array]:
    """The positions and types of a square section with patchy types, given their log abundances."""
    n_cells = max(round(n_cells * rng.uniform(0.6, 1.4)), 10)
    xy = rng.uniform(0, np.sqrt(n_cells / CELLS_PER_UM2), (n_cells, 2))
    preference = abundance + sum(0.8 * smooth_fields(rng, xy, len(abundance), scale) for scale in (70, 220))
    return xy, (preference + rng.gumbel(size=preference.shape)).argmax(1)


def leak(xy: Array, mean: Array, shares: Array) -> Array:
    """Hand shares (2, cells) of the cells' transcripts to their nearest neighbours, and to cells further off."""
    tree, (near_share, far_share) = KDTree(xy), shares / shares.sum(0).clip(1)
    distance, near = (values[:, 1:] for values in tree.query(xy, LEAK_NEIGHBOURS + 1))
    weight = 1 / (distance + 3)
    weight *= near_share[:, None] / weight.sum(1, keepdims=True)
    moves = sparse.csr_array(
        (weight.ravel(), (near.ravel(), np.arange(len(xy)).repeat(LEAK_NEIGHBOURS))), (len(xy),) * 2
    )
    if far_share.any():
        far = sparse.csr_array(tree.sparse_distance_matrix(tree, 3 * LEAK_REACH_UM, output_type="coo_matrix"))
        far.data = np.exp(-0.5 * (far.data / LEAK_REACH_UM) ** 2)
        moves += far * (far_share / far.sum(0))
    return (1 - near_share - far_share)[:, None] * mean + moves @ mean


def lay_out(sections: list[Array]) -> Array:
    """Place the sections in a grid, as on a tissue microarray."""
    pitch, per_row = max(xy.max() for xy in sections) + GAP_UM, int(np.ceil(np.sqrt(len(sections))))
    return np.vstack([xy + pitch * np.array(divmod(number, per_row))[::-1] for number, xy in enumerate(sections)])
