import pickle
import subprocess
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import msgpack
import numpy as np
import pytest

from sphered.api import BadInput, calls
from sphered.api.values import decode, encode


class Pair(NamedTuple):
    name: str
    place: tuple


@dataclass(frozen=True)
class Tally:
    best: Pair


def test_values_come_back_with_their_types():
    values = [
        [None, True, 1 << 80, -0.5, 1j, "\udcff", b"\0", Decimal("1.10")],
        {(1, 2): {3}, 4: Counter("aab"), "tally": Tally(Pair("a", (1, 2)))},
        (date(2026, 1, 2), datetime(2026, 1, 2, 3, tzinfo=UTC), timedelta(3, 4, 5)),
        [np.float64(1.5), np.bool_(True), np.arange(6).reshape(2, 3).T, np.zeros((0, 2))],
        np.array([(1, b"ab")], [("n", ">u2"), ("key", "S2")]),
    ]
    assert repr(decode(encode(values))) == repr(values)
    assert decode(encode(defaultdict(int, a=1))) == {"a": 1}


@pytest.mark.parametrize("value", [threading.Lock(), np.array([None]), np.ma.array([1], mask=1)])
def test_what_is_not_plain_data_is_refused_by_name(value):
    with pytest.raises(BadInput, match=f"cannot return a {type(value).__name__}"):
        encode([value])


def test_nothing_that_a_node_sends_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    forgeries = [
        ["record", subprocess.__name__, "Popen", [["touch", str(tmp_path / "ran")]]],
        ["array", "|O", [1], bytes(8)],
        ["eval", "1"],
    ]
    for data in (
        pickle.dumps(Touch()),
        *(encode(msgpack.ExtType(0, encode(f))) for f in forgeries),
    ):
        with pytest.raises((BadInput, ValueError)):
            calls.returned(calls._RETURNED + data)
    assert not (tmp_path / "ran").exists()
