"""Where tasks run: a supervised process, or a dask cluster."""
