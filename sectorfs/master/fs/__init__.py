"""The file system proper: permissions, names, attributes, open files, leases and locks.

`filesystem.MasterFileSystem` builds the parts and lists the handler of each request, so start
there. The layers above may use it and the parts that it holds. This package never calls them: they
follow its change records (`meta.changes`), and restrict their own folders through
`rules.FolderRules`. To add an attribute under `user.sector.`, see `sector_xattrs`.

A mount may hold changes in its log, under leases on folders. `access.EffectiveUser` recalls those
as a handler reaches an inode or changes a folder, and `batches` applies the log.
"""
