"""Retest the calls of a fit under other choices."""
