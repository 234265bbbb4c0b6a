"""Open files: buffered writes under a lease, cached layouts, read-ahead and locks.

A write goes from `File` to its inode's `FileWriter`, which gathers it in a `WriteBuffer`, uploads
that as an extent and commits it. A read goes from `File` through `ReadAhead` to the `LayoutCache`.
The `FilePrefetcher` opens and reads many small files at once, before they are asked for.

Other packages may use `files` (`open_files` and `Files`, with its `prefetcher` and
`budget`), `file` (`File`), and the type `layout_cache.Data`.
"""
