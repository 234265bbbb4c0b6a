"""Names derived from content, by which a replay finds the work that is already committed."""

import xxhash

from sectorfs.wire.framing import pack


def digest(*facts: object) -> str:
    """A name that the same facts give again, in any process."""
    return xxhash.xxh3_128_hexdigest(pack(facts))
