"""What snapshots show of the past. `Tree` is the way in for the rest of the master.

`versions` keeps an inode's old state at its first change after a snapshot, and `ahead` guesses
which will change next. `view` presents each snapshot as a read-only tree, under the inode numbers
of `numbers`.
"""
