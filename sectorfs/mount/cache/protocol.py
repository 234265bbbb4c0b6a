"""The mount's cache protocol, and all of its timings.

The promise is this: once a change has returned on one mount, no other mount shows what it replaced.
Three rules keep it.

1. An answer from the master holds for CACHE_SECONDS, counted from when it was asked for.
2. The master acknowledges a change only when every client that may hold an outdated answer has
   replied to an `Invalidate`, or that answer has run out (`master/sessions/`).
3. The mount replies to an `Invalidate` only when it has dropped its own copies, and the kernel has
   dropped or been told to drop its copies too.

In this package an *answer* comes from the master, a *reply* goes to the kernel, and a *notice*
tells the kernel to drop something. The *caller* is the thread that waits for a reply.

What is cached
--------------

| By     | What                 | For how long         | What ends it sooner                      |
|--------|----------------------|----------------------|------------------------------------------|
| mount  | attributes, names    | TRUST_SECONDS        | an `Invalidate`; a change made here      |
| mount  | a listing            | TRUST_SECONDS, less  | a change of one of its entries; for one  |
|        |                      | USEFUL_SECONDS       | fetched ahead, also of its folder        |
| mount  | that a name is not   | TRUST_SECONDS, for   | a change of the folder                   |
|        | in a whole listing   | one lookup of it     |                                          |
| client | a file opened ahead, | TRUST_SECONDS, for   | a change of the file or of a folder that |
|        | for one caller       | one open             | the master checked; a new connection or  |
|        |                      |                      | security policy                          |
| client | a small file's bytes | a few seconds        | a read of its end. They are of one       |
|        |                      |                      | version, so they cannot be out of date   |
| kernel | attributes           | what is left of the  | a notice, after an `Invalidate` or a     |
|        |                      | mount's time         | change that the kernel cannot foresee    |
| kernel | ACLs                 | until it renews the  | a notice, after an `Invalidate` or a     |
|        |                      | attributes           | lookup that finds others                 |
| kernel | names                | as for attributes    | a notice, after an `Invalidate`          |
| kernel | an open file's pages | without limit        | a notice, once the client finds that the |
|        |                      |                      | file has changed elsewhere               |
| kernel | a closed file's      | without limit        | an open that finds another version, or   |
|        | pages                |                      | that the mount has no version for        |
| kernel | a symlink's target   | without limit        | nothing, since it never changes          |

The names in `.jobs`, and all of `.replicas` and `.cluster`, are never cached. Nor may the kernel
cache that a name is absent, the names of a contended folder, a name whose inode it may still know
by a lost one (`dentries`), or attributes whose size was held back (`sizes`). A file's layout,
its unsent writes and the names in a leased folder are kept by the client (`client/files/`).

Who waits for whom
------------------

A notice may need a lock that a caller holds while it waits for the mount, and the mount may in turn
be waiting for the mount that made the change. So the waits that could form such a cycle are
bounded. A file is *quiet* when no size is on its way to the kernel, which a notice or a write would
make the kernel ignore.

| Who waits              | For what                                        | At most               |
|------------------------|-------------------------------------------------|-----------------------|
| a change's author      | the replies to `Invalidate`                     | CACHE_SECONDS         |
| the reply to that      | the kernel to drop a name that it has cached    | the name's time-out   |
|                        | it to drop the pages, unless a write holds one  | CACHE_SECONDS         |
|                        | it to make an inode, to drop its attributes     | INSTANTIATION_SECONDS |
| a notice or a write    | the file to be quiet                            | LONGEST_QUIET_SECONDS |
|                        | the caller of a short read to wake              | WAKING_SECONDS        |
| a write                | a drop of the pages that it would make wrong    | LONGEST_DROP_SECONDS  |
| a read that ends short | the sizes and notices that are on their way     | LONGEST_DROP_SECONDS  |
| an open                | the notices from before the file's last close   | LONGEST_DROP_SECONDS  |
|                        | later notices to reach the kernel               | LONGEST_DROP_SECONDS  |
| a getattr              | a drop whose change is already acknowledged     | LONGEST_DROP_SECONDS  |
|                        | an append that may be misplaced                 | LONGEST_HOLD_SECONDS  |
| such an append         | the readers that are under way                  | LONGEST_READ_SECONDS  |
| an open for reading    | the request that is opening its file ahead      | CACHE_SECONDS         |
| a lock                 | the drop of the file's outdated pages           | no limit              |
| an unlock              | the kernel to write back the holder's mappings  | no limit              |
| a rename               | a name that the kernel has wrong to run out     | the name's time-out   |
| a placeholder's ESTALE | the kernel to drop the inode's lost names       | CACHE_SECONDS         |

Where each rule is kept
-----------------------

| Module             | Its rule                                                                    |
|--------------------|-----------------------------------------------------------------------------|
| `metadata`         | No answer is used after its time, or after a change that overtook it        |
| `coherence`        | Each reply gets its time-outs, and each `Invalidate` its notices            |
| `acls`             | The ACLs that the kernel is given belong to the attributes that it has      |
| `lookups`          | A listing answers only the caller who asked for it                          |
| `readers`          | A file opened ahead is used only while the master would open it the same    |
| `sizes`, `pages`   | The kernel's size never takes in the zeros with which it has padded a page  |
| `append_gate`      | No reader sees an append that the kernel has copied to the wrong position   |
| `dentries`,        | The kernel never holds one inode by a lost name and by its new one, since   |
| `ops.placeholders` | it would then report a rename as done without asking                        |
"""

from sectorfs.protocol.sessions import CACHE_SECONDS

# Names and attributes.

# The kernel counts a time-out from when the caller wakes, which is somewhat after the reply.
TRUST_SECONDS = 0.9 * CACHE_SECONDS
# A listing with less time left is fetched again, or else the stat of each entry would ask anew.
USEFUL_SECONDS = 0.2
# A folder is contended for this long after another mount changed a name that the kernel had cached.
CONTENTION_SECONDS = 5.0
# The kernel makes an inode only when the caller of the lookup wakes, which may take this long.
INSTANTIATION_SECONDS = 0.1
# A system call may use a name for HOLD_TICKS ticks after the reply that gave it. That covers the
# kernel's time-out, and a call that began just before its end.
TICK_SECONDS = 0.25
HOLD_TICKS = 6

# Sizes and pages.

# How long a closed file's last size is remembered, since the kernel may still go by it at the next
# open. A read begins within a second of the kernel's asking for the size.
SIZE_MEMORY_SECONDS = 2.0
# How long the kernel is given to repeat a read that the mount has refused.
REPEATING_SECONDS = 0.4
# Shorter than CACHE_SECONDS, which leaves time for the drop before the master stops waiting.
LONGEST_QUIET_SECONDS = 0.6 * CACHE_SECONDS
# The handlers that a drop waits for may all be waiting for that drop.
LONGEST_DROP_SECONDS = 10.0
# After a drop, notices are repeated until no request is unread. A busy mount always has one.
LONGEST_VOIDING_SECONDS = 0.02
# How often the reply to an `Invalidate` looks whether a write is holding up its drop.
HELD_UP_POLL_SECONDS = 0.005
# An append that may be misplaced waits this long for readers, and holds new ones this long.
LONGEST_READ_SECONDS = 0.1
LONGEST_HOLD_SECONDS = 2.0
# Pages of a mapping that are written back after the close are committed together within this time.
WRITEBACK_GATHER_SECONDS = 0.005

# Callers. The kernel acts on a reply in the caller's own thread, and does not say when it has. So
# the mount watches that thread in /proc.

POLL_SECONDS = 0.001
# A caller counts as having woken once it sleeps again, or has run for WAKING_NANOSECONDS, or after
# WAKING_SECONDS in any case. One that /proc does not show gets UNSEEN_WAKING_SECONDS.
WAKING_NANOSECONDS = 200_000
WAKING_SECONDS = 0.7
UNSEEN_WAKING_SECONDS = 0.005
# On a busy host, a caller may need this long to fall asleep after it has sent its request. Only
# then does /proc show its system call.
FALLING_ASLEEP_SECONDS = 1.0
