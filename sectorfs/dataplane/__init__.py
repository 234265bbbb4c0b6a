"""The data plane: moving the bytes of extents to and from slaves.

This is the one place that knows how an extent's bytes are fetched and stored. It has no session
with a master: layouts, placements and grants come from the caller. So clients, SPEs, the master
and the slaves all use it.

Other packages may use:

- `extents`: `open_extent_io` and `ExtentIO`, which read and write extents, trying each copy once.
- `layouts`: `read_by_layout`, which reads a range of a file and retries with fresh layouts.
- `bulk`: `read_whole_files`, which reads many small files in one request to each slave.
- `retry`: `RetryPolicy`, `Retry` and `retrying`, the rule for trying again.
- `blobs`: `Blobs`, for the master's backup.
- `tunnels`: `IDLE_SECONDS`, on which both ends of a tunnel agree.
"""
