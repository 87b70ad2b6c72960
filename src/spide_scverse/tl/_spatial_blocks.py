import numpy as np
import pandas as pd

from spide_scverse._arrays import labelled, per_group
from spide_scverse._data.checks.arguments import check_key, check_whole, seed_of
from spide_scverse._data.coordinates import read_positions
from spide_scverse._data.obs import Data, resolve_table
from spide_scverse._data.sections import MARK, are_spatial_blocks, cut_spatial_blocks, read_sections
from spide_scverse._data.stored import store
from spide_scverse._docstrings import documented


@documented(after=None)
def spatial_blocks(
    data: Data,
    *,
    library_key: str | None,
    n_blocks: int = 8,
    key_added: str = "spide_block",
    spatial_key: str = "spatial",
    coordinate_system: str | None = None,
    rng: int | np.random.Generator | None = 0,
    table_key: str | None = None,
) -> None:
    """Cut each section into compact blocks, to stand in for patients in `tl.fit`.

    The conclusions are then about these sections only. Blocks must be several times wider than the largest bandwidth.

    Parameters
    ----------
    n_blocks
        Blocks per section, by k-means on the coordinates.
    key_added
        The column of `obs` to write.
    spatial_key, coordinate_system
        Where the coordinates are, as in `tl.niches`.

    Returns
    -------
    None. Reads the coordinates. Writes `obs[key_added]`, and `uns[key_added]`, which marks that column as blocks.

    Examples
    --------
    >>> spide.tl.spatial_blocks(adata, library_key="section", n_blocks=2)
    """
    adata = resolve_table(data, table_key)
    check_key(key_added)
    check_whole(2, n_blocks=n_blocks)
    store.check_can_hold(adata)
    if (key_added in adata.obs.columns or key_added in adata.uns) and not are_spatial_blocks(adata, key_added):
        raise ValueError(f"{key_added!r} holds something else, which would be lost. Delete it, or choose `key_added`.")
    section = read_sections(adata, library_key)
    xy = read_positions(data, adata, spatial_key, coordinate_system)[:, :2]
    seed = seed_of(rng)
    block = cut_spatial_blocks(adata, xy, section, n_blocks, np.random.default_rng(seed))

    sections = pd.Series(section.categories[per_group(block[block >= 0], section.codes[block >= 0])])
    numbers = sections.groupby(sections).cumcount() + 1
    names = [f"{'' if library_key is None else f'{of}, '}block {n}" for of, n in zip(sections, numbers, strict=True)]
    adata.uns[key_added] = {MARK: n_blocks, "rng": str(seed)}
    adata.obs[key_added] = labelled(block, names)
