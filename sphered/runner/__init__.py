"""Runs one task in this process: it reads the records, runs the program, and collects the output.

The same code runs in an SPE host's sandbox and in `sphere try`. It has no connection to the
cluster, and moves all its bytes through a `TaskIO` that its caller supplies.

Other packages may use `run.run_task` and what it takes: `task_io`, `local` (a TaskIO with no host),
`folders` and `objects`. They may also use `functions` and `views`.
"""
