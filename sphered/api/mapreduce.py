"""Map, combine and reduce, as two stages with a shuffle between them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from sphered.api.job import Job
from sphered.api.objects import objects_in, write_object
from sphered.api.params import BadInput
from sphered.api.stream import Stream
from sphered.model.spec import MAX_BUCKETS
from sphered.udf import Output, Segment, bucket_of

Key = TypeVar("Key", bytes, str, int)
Mapper = Callable[[Segment], Iterable[tuple[Key, Any]]]
Reducer = Callable[[Key, list[Any]], Any]

PAIRS_IN_MEMORY = 1 << 18
INPUT_PER_BUCKET = 16 << 20


def map_reduce(
    job: Job,
    stream: Stream,
    mapper: Mapper[Key],
    reducer: Reducer[Key],
    *,
    combiner: Reducer[Key] | None = None,
    records: str = "lines",
    buckets: int = 0,
) -> Stream:
    """Gives lines of a key, a tab and its reduced value, sorted by key within each part.

    `mapper` yields a segment's pairs. `combiner` folds some of a key's values into one, before
    the shuffle. `reducer` gets what is left of them, in the order of the input.
    """
    shuffled = job.run(
        _map,
        stream,
        name="map",
        params={"mapper": mapper, "combiner": combiner},
        records=records,
        output_header=False,
        buckets=buckets or min(MAX_BUCKETS, 1 + stream.size // INPUT_PER_BUCKET),
    )
    params = {"reducer": reducer}
    return job.run(_reduce, shuffled, name="reduce", params=params, records="file", final=True)


def _map(segment: Segment, out: Output, mapper: Mapper[Any], combiner: Reducer[Any] | None) -> None:
    pairs = iter(mapper(segment))
    while groups := _grouped(itertools.islice(pairs, PAIRS_IN_MEMORY)):
        shares: dict[int, list[tuple[Any, list[Any]]]] = defaultdict(list)
        for key, values in groups.items():
            if not isinstance(key, bytes | str | int):
                raise BadInput(f"the mapper gave the key {key!r:.80}: keys are bytes, str or int")
            share = shares[bucket_of(_text(key), out.buckets)]
            share.append((key, [combiner(key, values)] if combiner else values))
        for bucket, share in shares.items():
            write_object(out, share, bucket)


def _reduce(segment: Segment, out: Output, reducer: Reducer[Any]) -> None:
    groups = _grouped(itertools.chain.from_iterable(objects_in(segment.data)))
    for key in sorted(groups):
        value = reducer(key, list(itertools.chain.from_iterable(groups[key])))
        out.write(b"%b\t%b\n" % (_text(key), _text(value)))


def _grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def _text(value: object) -> bytes:
    return value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
