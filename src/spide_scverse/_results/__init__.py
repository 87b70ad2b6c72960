"""From the record of a fit to p-values and tables. No counts are read."""
