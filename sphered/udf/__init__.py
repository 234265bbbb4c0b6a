"""What authors of UDFs import. A UDF is `function(segment, out, **params)`; see docs/udfs.md.

The names below are the interface for users. The runner also uses `elements`, `output` and
`segment`, and implements their `Sink` and `SegmentContent`.
"""

from sphered.records.formats import BadRecords
from sphered.records.keys import bucket_of, key_of
from sphered.records.tables import Table
from sphered.udf.elements import per_file, per_group, per_record
from sphered.udf.output import Output
from sphered.udf.segment import Segment

__all__ = [
    "BadRecords",
    "Output",
    "Segment",
    "Table",
    "bucket_of",
    "key_of",
    "per_file",
    "per_group",
    "per_record",
]
