"""Sphere: programs that run in parallel on the nodes that hold their data.

Users import `sphered.api` and `sphered.udf`, and `python -m sphered` starts the daemon. Each
package imports only from those before it in this list: records, model, udf, runner, api, scheduler,
jobs, spe, dask, daemon, cli. docs/tour-of-a-job.md follows one job through them.
"""
