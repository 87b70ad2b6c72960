"""AnnData and SpatialData in, the checks, count blocks, and the stored format."""
