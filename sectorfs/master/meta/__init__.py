"""The metadata: inodes, entries and files' maps, as rows of one SQL store.

This is the master's lowest layer. It checks no permissions and keeps no rule of POSIX. Other
packages may use `store` (transactions), `tree.Tree` and `inode.Inode`, `maps.FileMaps`, and
`changes`, which defines the records that transactions emit and says how to subscribe to them.
"""
