"""The sphered service: it claims runs from the master, runs their jobs, and writes the results.

Its public surface is `spool.Spool`. `results` writes each run's `.status`, `.log` and `.done`,
and `leftovers` removes what ended runs have left in the work area.
"""
