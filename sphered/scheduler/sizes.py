"""How large segments are."""

SMALLEST_SEGMENT = 8 << 20
LARGEST_SEGMENT = 128 << 20


def even_share(total: int, slots: int) -> int:
    """The size that gives every SPE the same number of segments, within the bounds."""
    rounds = max(1, -(-total // (slots * LARGEST_SEGMENT)))
    share = -(-total // (slots * rounds))
    # Cuts fall between records, so an exact share would often leave one more, small segment.
    return min(max(share + share // 64, SMALLEST_SEGMENT), LARGEST_SEGMENT)
