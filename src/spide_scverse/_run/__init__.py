"""The one scheduler: threads, a GPU or a Dask cluster. It knows no statistics."""
