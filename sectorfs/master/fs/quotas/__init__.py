"""Quotas on folders and users. The usage that they limit is counted in `meta/usage`.

`table` stores them, and `meter` knows how much of each is used. `enforcer` refuses the requests
that would pass one, and decides which folders may be leased under one. `settings` and
`uncommitted` close the ways round: more copies, snapshots, and extents that are never committed.
`removal` follows a folder to the trash and back. `requests` answers users. `service` joins these
parts.
"""
