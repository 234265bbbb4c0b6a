"""`engine = "dask"`: Dask starts an SPE host on each of its workers, and sphered uses those."""
