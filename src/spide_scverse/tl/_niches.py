import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from spide_scverse._arrays import labelled, shares
from spide_scverse._cells.kernel import Edge, kernel_sums
from spide_scverse._data import limits
from spide_scverse._data.checks.arguments import bandwidths, check_choices, check_positive, check_whole
from spide_scverse._data.coordinates import read_positions
from spide_scverse._data.gradients import gradient_niches
from spide_scverse._data.ligands import Ligands, Sources
from spide_scverse._data.obs import Data, check_labels, resolve_table, texts
from spide_scverse._data.sections import read_sections
from spide_scverse._data.stored import store
from spide_scverse._data.tissue import niche_fingerprint, piece_codes, read_tissue, type_niches
from spide_scverse._data.weights import Typing
from spide_scverse._docstrings import documented
from spide_scverse._model import NicheInfo, counted_types, names_of
from spide_scverse._run.threads import default_threads


@documented(after=None)
def niches(
    data: Data,
    *,
    cluster_key: str | None = None,
    proportions_key: str | None = None,
    library_key: str | None,
    sigma: float | Sequence[float] | None = None,
    gradients: str | Sequence[str] | None = None,
    ligands: Ligands | None = None,
    spatial_key: str = "spatial",
    um_per_unit: float = 1,
    coordinate_system: str | None = None,
    merge: Mapping[str, Sequence[str]] | None = None,
    edge: Edge = "diggle",
    layer: str | None = None,
    size_key: str | None = None,
    n_jobs: int | None = None,
    table_key: str | None = None,
    key: str = "spide",
) -> None:
    """Measure what surrounds each cell: each cell type, and any gradients and ligands.

    A type's niche is a Gaussian kernel count within the cell's section. Cells with no type or no section are left out,
    and separate islands of tissue under one name are treated as sections of their own.

    Parameters
    ----------
    cluster_key
        The column of `obs` with the cell types.
    proportions_key
        For spots, in place of `cluster_key`: the key of `obsm` with a DataFrame of proportions or abundances, a column
        for each type. A type's niche is then its percentage of the spots around. Spots with no weights are left out.
    library_key
        The column of `obs` with the sections: connected pieces of one patient's tissue, such as TMA cores. None says
        that all the cells lie in one section.
    sigma
        The bandwidths: the kernel's standard deviation in µm, not a radius. By default 10, 30, 50 and 70 for cells,
        and one and two times the distance between spots.
    gradients
        Numeric columns of `obs` to take as niches, such as a distance from `tl.distance` or a stain. Slopes are per
        unit of the column. A score that was made from the tested genes will find those genes.
    ligands
        Genes whose expression in the surrounding cells of a type is a niche, as in `{"CXCL12": "Fibroblast"}`. Or a
        list of genes, or a table with the columns `ligand` and `receptor`: each ligand on the panel is then taken from
        the types that express it. Complexes are joined by `_`.
    spatial_key
        The key of `obsm` with the coordinates.
    um_per_unit
        The size of one unit of the coordinates, if they are not in µm. For Xenium, `obsm["spatial"]` is in µm already;
        only its `"global"` coordinate system is in pixels, of 0.2125.
    coordinate_system
        For a SpatialData: use the centroids of the annotated elements in this coordinate system, not `obsm`. After
        `spatialdata.concatenate`, give the name without the samples' suffixes.
    merge
        Niches that sum several types and replace them, as in `{"T": ["CD4 T", "CD8 T"]}`. The types stay separate as
        index types.
    edge
        Correct for the section's bounding box at each counted cell (`"diggle"`), at the cell whose niche it is
        (`"uniform"`), or not at all (`"none"`). Spots need no correction.
    layer, size_key
        For ligands: the raw counts and each cell's total, as in `tl.fit`.

    Returns
    -------
    None. Writes `obsm["{key}_niche_{sigma}"]` (cells by niches, before log1p), `obsm["{key}_position"]` and
    `uns[key]["niches"]`, and drops any earlier niches under that key, with all that was made from them.

    Examples
    --------
    >>> adata = spide.datasets.toy()
    >>> spide.tl.niches(adata, cluster_key="cell_type", library_key="section")
    >>> spide.tl.niches(adata, cluster_key="cell_type", library_key="section", ligands={"gene_9": "Fibroblast"})
    """
    adata = resolve_table(data, table_key)
    store.check_writable(adata, key)
    given_sigmas = None if sigma is None else bandwidths(sigma)
    check_positive(um_per_unit=um_per_unit)
    check_whole(1, n_jobs=n_jobs)
    n_jobs = n_jobs or default_threads()
    check_choices(edge=(edge, Edge))
    typing, section = Typing.read(adata, cluster_key, proportions_key), read_sections(adata, library_key)
    if cluster_key is not None:
        limits.CELL_TYPES.check(len(typing.types), f"obs[{cluster_key!r}]")
        check_labels(labelled(typing.code, typing.types), cluster_key)
    elif ligands is not None:
        raise ValueError("A spot does not say which of its cells made a ligand. Leave `ligands` out for spots.")
    check_labels(section, library_key)
    types = typing.types
    niches, gradient_names = type_niches(types, merge), texts(gradients) or []
    limits.GRADIENTS.check(len(gradient_names), "`gradients`")
    positions = read_positions(data, adata, spatial_key, coordinate_system) * um_per_unit
    tissue = read_tissue(adata, positions, section, typing, given_sigmas, n_jobs)
    for note in tissue.notes:
        warnings.warn(str(note), stacklevel=2)

    xy, piece, sigmas = tissue.position[:, :2], piece_codes(tissue.position), tissue.sigmas
    counted = np.where(piece >= 0, counted_types(niches, types).argmax(1)[typing.code], -1)
    added, of_gradients = gradient_niches(adata, gradient_names, piece)
    if typing.weights is None:
        columns = [kernel_sums(xy, piece, counted[:, None] == np.arange(len(niches)), sigmas, edge, n_jobs)]
    else:
        sums = kernel_sums(xy, piece, typing.weights @ counted_types(niches, types), sigmas, "none", n_jobs)
        columns = [[100 * shares(own) for own in sums]]
    if ligands is not None:
        sources = Sources.of(adata, ligands, niches, counted, layer, size_key, n_jobs)
        columns.append(list(map(sources.by_niche, kernel_sums(xy, piece, sources.amounts, sigmas, edge, n_jobs))))
        added = sources.niches + added
    if repeated := [name for name, n in Counter(names_of(niches + added)).items() if n > 1]:
        raise ValueError(f"Two niches would be named {repeated[0]!r}. Rename the column or the cell type.")
    values = [np.hstack([*parts, of_gradients]) for parts in zip(*columns, strict=True)]
    source = spatial_key if coordinate_system is None else None
    info = NicheInfo(
        cluster_key=cluster_key,
        library_key=library_key,
        spatial_key=source,
        coordinate_system=coordinate_system,
        um_per_unit=um_per_unit,
        edge=edge,
        sigmas=sigmas,
        types=types,
        niches=niches + added,
        notes=tissue.notes,
        fingerprint=niche_fingerprint(adata, typing, library_key, source, tissue.position),
        proportions_key=proportions_key,
    )
    store.write_niches(adata, key, info, tissue.position, values)
