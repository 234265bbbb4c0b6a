"""A client's session with the master, which outlives broken connections and changes of master.

Other packages may use:

- `client`: `open_client` and `Client`, whose `call` sends a request and applies a change once.
- `upload`: `Upload`, which stores new extents and keeps them until they are committed.
- `grants`: `GrantPool` and `SharedGrant`, for a job, whose SPEs write under its grants.
"""
