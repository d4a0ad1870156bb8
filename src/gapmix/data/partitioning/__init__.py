"""Tables that are processed in partitions: Polars LazyFrames, Dask collections and large files."""
