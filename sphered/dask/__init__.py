"""`engine = "dask"`: Dask starts an SPE host on each of its workers, and sphered uses those.

Its public surface is `engine.DaskEngine`. `tasks` runs in Dask's own processes, `host` runs beside
a worker, and the other modules run in sphered.
"""
