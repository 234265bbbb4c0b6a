"""The content of files: maps, leases and locks."""
