"""AnnData and SpatialData in: the checks, the count readers and the stored format. No part of a fit runs here."""
