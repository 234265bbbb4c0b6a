"""Keeps the kernel's caches, and the mount's own, true to the cluster.

`protocol` states the rules and holds their timings; read it first. The handlers work through
`coherence.MountCaches`, which owns the `metadata` cache, the `dentries` and each open file's
`pages`. `lookups` and `walks` fetch metadata before it is asked for, and `readers` small files, in
the order that `read_order` expects.
"""
