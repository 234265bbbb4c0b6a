"""Decides which segment runs on which node, and when a slow or silent attempt is repeated.

Nothing here does I/O or reads a clock, so tests drive it with a simulation. Other packages may use
every module: `assignment.Scheduler` and its terms in `work`, `sizes` for the default size of a
segment, and `buckets` for the node that owns each bucket.
"""
