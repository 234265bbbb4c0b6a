"""The `sector` command. `main` lists the module of each subcommand.

A module is imported only when one of its commands is used, and imports what is slow inside its
functions, so that `--help` and completion answer quickly.

The `sphere` command may use `common`. Tests and benchmarks run clusters with `local_cluster`.
"""
