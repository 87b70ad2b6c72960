"""Simulated cohorts that store their truth."""

from spide_scverse.datasets._simulate import simulate
from spide_scverse.datasets._toy import toy

__all__ = ["simulate", "toy"]
