"""Plumbing that every program needs, and that knows nothing of the cluster's protocol.

Other packages may use every module here:

- `config` reads TOML files, `locations` says where they usually are, and `addresses` and `sizes`
  parse the values in them.
- `service` runs a daemon, with its `logs` and its `metrics`.
- `tasks`, `events`, `backoff` and `reconnect` run tasks, wake them, and try again.
- `atomic` replaces local files safely, and `folder_lock` lets one process at a time do so.
- `linux`, `mounts` and `apparmor` deal with the host.

The errors are one layer lower, in `sectorfs.errors`, since users import them.
"""
