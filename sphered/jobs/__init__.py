"""Runs one job inside sphered, from its spec to its published output.

A job's state lies in a hidden folder in Sector (`workspace`), so another sphered can carry it on.
`job` is the outline. It finds and pins the input (`matching`, `pairing`, `pinning`), and runs each
stage (`stages`) or driver (`driver`). `planning` decides a stage's tasks, and `task_set` runs each
on a host (`hosts`, `callbacks`) and commits one result. `output` publishes the last stream.

Other packages may use `job.run_job` and what it takes (`context.Engine`, `reporter`, `matching`,
`hosts.HostPool`, `listed_hosts`), `workspace.folder_name` and `concurrency`. `sphere try` also uses
`planning`, `streams`, `pairing` and `input_indexes`.
"""
