"""The trash, which keeps what was removed or replaced under `.trash/YYYY-MM-DD/PATH`.

It consists of ordinary inodes, so permissions, repair, compaction and the backup treat it like any
other tree. It holds copies, which share their extents with the originals. An original goes the way
that it would without a trash, so whoever has it open sees a removed file.

| Module       | Job                                                                          |
|--------------|------------------------------------------------------------------------------|
| `intake`     | Copies a file into the trash just before it is removed, replaced or emptied  |
| `queue`      | Holds removed files whose copies are left for a pause in the removals        |
| `trees`      | Takes in a whole tree, and works off the backlog                             |
| `backlog`    | Lists the large copies that are unfinished, and makes requests wait for them |
| `folders`    | Finds or makes a folder's counterpart, and keeps its rights no wider         |
| `versions`   | Frees a name that is taken, and bounds the versions of one path              |
| `earlier`    | Sets aside what a folder had lost before it was removed itself               |
| `lock_files` | Takes the plain name from a stale lock or journal                            |
| `area`       | Says which folders lie in the trash, and how long the others keep things     |
| `table`      | Records when each inode expires, and sums up their size                      |
| `expiry`     | Removes what is due, and the oldest when space is short                      |
| `rules`      | What the file system must refuse in the trash, and wait for before a look    |
"""
