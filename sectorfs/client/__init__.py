"""The async client, through which the mount, the commands and sphered reach Sector.

It has three layers, and each uses only those before it:

1. `session`: calls to the master that survive lost connections, and the storing of new extents.
2. `files`: open files, with buffered writes, read-ahead and locks.
3. The path API, and what is built on it:

   - `paths`: `Paths`, for names, attributes and whole files.
   - `blocking`: `shared_client`, for programs that are not async.
   - `transfer`: the copying of trees, for `sector put` and `sector get`.
   - `fsspec`: the `sector://` file system, with its `patterns`.
"""
