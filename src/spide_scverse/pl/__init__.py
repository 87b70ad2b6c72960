"""Plots. Each takes `ax=`, returns the Axes and never shows the figure."""

from spide_scverse.pl._lambda_by_celltype import lambda_by_celltype

__all__ = ["lambda_by_celltype"]
