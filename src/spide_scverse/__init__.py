"""Which genes in one cell type change with the cell types around it, and whether that differs between patients."""

from importlib.metadata import version

from spide_scverse import datasets, get, pl, tl

__all__ = ["datasets", "get", "pl", "tl"]
__version__ = version("spide_scverse")
