"""The files and folders that other programs leave among their data, and that are not data."""

import re
from collections.abc import Collection

# Hadoop ignores every name that starts with an underscore. That would lose users' own files.
_MARKER = re.compile(
    rb"""
      _(SUCCESS|FAILED|temporary|common_metadata|spark_metadata|delta_log|impala_insert_staging)
    | _(started|committed|committed_vacuum)_?\d+     # Databricks
    | .*(\._COPYING_|_\$folder\$)                    # a copy under way; a folder, on S3
    | __MACOSX | Thumbs\.db | [Dd]esktop\.ini | @eaDir
    """,
    re.VERBOSE | re.DOTALL,
)
_MARKERS_BESIDE_PARTS = (b"_logs", b"_metadata")  # elsewhere, these may be anybody's


def is_marker(name: bytes, siblings: Collection[bytes]) -> bool:
    if name in _MARKERS_BESIDE_PARTS:
        return any(each.startswith((b"part-", b"part.", b"_SUCCESS")) for each in siblings)
    return bool(_MARKER.fullmatch(name))
