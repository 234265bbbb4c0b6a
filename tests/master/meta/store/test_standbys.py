"""The rules for PostgreSQL's standbys. tests/master/test_postgres.py has them with real servers."""

import pytest

from sectorfs.master.meta.store.standbys import (
    KnownStandbys,
    Standby,
    StandbyReport,
    absent,
    asynchronous,
    obstacle,
    remember,
)

UNSEEN = [Standby("db2", None), Standby("15/Main", None)]


def why(names="", connected=(), **more):
    seen = StandbyReport("1", 100, names, list(connected), **more)
    return obstacle(remember(KnownStandbys(), seen), seen, 100)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("", ["db2", "15/Main"]),
        ("*", []),
        ("DB2", ["15/Main"]),
        ('any 1 (db2, "15/main")', []),
        ('FIRST 2(db22,"15/Main")', ["db2"]),
        ('db2,"15/Main"', []),
    ],
)
def test_a_standby_is_asynchronous_unless_it_is_listed(names, expected):
    assert asynchronous(StandbyReport("1", 0, names, UNSEEN)) == expected


def test_deletions_wait_for_every_standby_and_not_only_for_a_quorum():
    assert not why()
    assert not why("ANY 2 (*)", UNSEEN)
    assert not why("db2", UNSEEN[:1])
    assert "cannot see" in why("ANY 1 (*)", UNSEEN)
    assert "cannot see" in why("", UNSEEN, asked=[Standby("a", 100)])
    assert not why("", UNSEEN, asked=[Standby("a", 100), Standby("b", 101)])
    assert "'b' is behind" in why("", UNSEEN, asked=[Standby("a", 100), Standby("b", 99)])
    assert "'a' is behind" in why("*", [Standby("a", 99)])
    assert "slot 'old'" in why(idle_slots=[Standby("old", 99)])


def test_standbys_that_left_are_remembered_but_for_the_one_that_was_promoted():
    def missing(timeline, count):
        nonlocal remembered
        seen = StandbyReport(timeline, 0, "", [Standby("walreceiver", 0)] * count)
        remembered = remember(remembered, seen)
        return len(absent(remembered, seen))

    remembered = KnownStandbys()
    assert [missing("1", count) for count in (1, 2, 1, 0, 2)] == [0, 0, 1, 2, 0]
    assert [missing("2", count) for count in (0, 1, 0)] == [2, 0, 1]
