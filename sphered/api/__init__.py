"""Sphere from Python: for drivers, which are handed a Job, and for scripts, which `connect`.

The names below are the interface for users, and docs/api.md describes them. The rest of sphered may
also use `driver` and `params`, where an SPE host enters a driver, and `find_spool` and
`spool_folder`, which reach `.jobs`. Stored specs name `relay` and `calls`, so those cannot move.
"""

from sphered.api.job import Job, Run, StageOptions
from sphered.api.mapreduce import map_reduce
from sphered.api.objects import objects_in, write_object
from sphered.api.params import BadInput
from sphered.api.script import Session, connect
from sphered.api.stream import Part, Stream
from sphered.model.spec import MAX_BUCKETS
from sphered.records.names import folded
from sphered.udf import (
    BadRecords,
    Output,
    Segment,
    Table,
    bucket_of,
    per_file,
    per_group,
    per_record,
)

__all__ = [
    "MAX_BUCKETS",
    "BadInput",
    "BadRecords",
    "Job",
    "Output",
    "Part",
    "Run",
    "Segment",
    "Session",
    "StageOptions",
    "Stream",
    "Table",
    "bucket_of",
    "connect",
    "folded",
    "map_reduce",
    "objects_in",
    "per_file",
    "per_group",
    "per_record",
    "write_object",
]
