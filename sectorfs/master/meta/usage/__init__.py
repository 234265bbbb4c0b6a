"""How many bytes and files lie below each folder, by owner. `Tree.usage` is the way in.

`ledger` turns change records into charges, `totals` stores the sums of those, and `recount` counts
everything afresh, for fsck and for a database that has no totals yet.
"""
