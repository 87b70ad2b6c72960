"""Limits far above real use, so that a wrong column is refused before it can exhaust memory."""

from typing import NamedTuple


class Limit(NamedTuple):
    most: int
    what: str
    fix: str

    def check(self, found: float, subject: str) -> None:
        if found > self.most:
            raise ValueError(f"{subject} has {found:,.0f} {self.what}; the limit is {self.most:,}. {self.fix}")


CELL_TYPES = Limit(500, "cell types", "`cluster_key` should name the cell types, not the cells.")
NICHES = Limit(150, "niche types", "Use coarser labels, or join types with `merge=`.")
LIGANDS = Limit(2_000, "pairs of ligand and sender", "Keep the rows of the table that your question is about.")
GRADIENTS = Limit(100, "columns", "Each is a fit of its own: name those that your question is about.")
SECTIONS = Limit(20_000, "sections", "`library_key` should name the pieces of tissue, not the cells.")
BANDWIDTHS = Limit(20, "bandwidths", "Nearby bandwidths give the same answer: use a few.")
EXTENT = Limit(50_000, "bandwidths from edge to edge", "Remove cells with stray coordinates, or check `um_per_unit`.")
LEVELS = Limit(500, "levels", "It should name subtypes or domains, not cells.")
UNITS = Limit(2_000, "patients (counted once per condition)", "`sample_key` should name the patients, not the cells.")
DESIGN_COLUMNS = Limit(
    60, "design columns", "A label takes a column per level: store numbers as numbers, and leave out identifiers."
)
CONTRASTS = Limit(100, "contrasts", "Compare with one `reference=` in place of `contrasts='all'`, or join levels.")
EVIDENCE = Limit(
    2_000_000, "patients × niche types²", "Join types with `merge=` in `tl.niches`, or use coarser labels."
)
# Each of a gene's five parts has a slope on each niche.
SPOT_EVIDENCE = Limit(
    200_000, EVIDENCE.what, "Join niches with `merge=` in `tl.niches`, or add similar types' weights."
)
COEFFICIENTS = Limit(
    1_500, "patient-level design columns × niche types", "Use fewer covariates, or join types with `merge=`."
)
COUNT = Limit(2**24, "counts of one gene in one cell", "Pass raw counts with `layer=`.")
GENE_SETS = Limit(100_000, "gene sets", "Test one collection at a time.")
REGIONS = Limit(100, "regions", "`groupby` should name regions of tissue, not cells.")
SPATIAL_BLOCKS = Limit(2_000, "blocks", "Use a smaller `n_blocks`, or fewer sections.")
FIELD_SECTIONS = Limit(100, "sections", "Use method='score', with the patients in `sample_key`.")
