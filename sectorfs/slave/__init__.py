"""The slave: keeps extents on one disk, serves them, and follows the master's orders.

`volume` is the disk, and knows nothing of the network. `server` builds on it, and `__main__` starts
both. Other packages use only `config.SlaveConfig`, and `volume.blobs.OfflineBlobs` for a restore.
"""
