"""The slave: keeps extents on one disk, serves them, and follows the master's orders.

`volume` is the disk, and knows nothing of the network. `server` builds on it, and `__main__` starts
both. Other packages use only `config`, and `volume.blobs.OfflineBlobs` for a restore. `sector disk`
also reads a store's label and id file, and calls `server.membership.list_slaves`.
"""
