import errno

from sectorfs.errors import SectorError
from sectorfs.securityd import throttle
from sectorfs.securityd.throttle import Throttle
from tests.support.security import refused


def allowed(slower, name, host, now):
    try:
        slower.begin(name, host, now)
    except SectorError:
        return False
    return True


def test_the_wait_doubles_after_three_wrong_passwords():
    slower = Throttle()
    times = [tick / 4 for tick in range(160) if allowed(slower, "ana", "10.0.0.1", tick / 4)]
    assert times == [0, 0.25, 0.5, 1.5, 3.5, 7.5, 15.5, 31.5]
    with refused("again in 24 s", errno.EAGAIN):
        slower.begin("ana", "10.0.0.1", 40)


def test_a_day_of_guessing_from_one_address_gives_about_300_tries():
    slower = Throttle()
    assert sum(allowed(slower, "ana", "10.0.0.1", now) for now in range(0, 86400, 5)) < 310


def test_one_stranger_does_not_delay_the_owner_at_another_address():
    slower = Throttle()
    for now in range(3600):
        allowed(slower, "ana", "10.6.6.6", now)
    assert allowed(slower, "ana", "10.0.0.1", 3599)


def test_many_strangers_are_slowed_together_but_not_an_address_that_has_logged_in():
    slower = Throttle()
    slower.begin("ana", "10.0.0.1", 0)
    slower.succeeded("ana", "10.0.0.1")
    assert sum(allowed(slower, "ana", f"10.6.6.{host}", 1) for host in range(200)) == 30
    assert allowed(slower, "ana", "10.0.0.1", 1)
    assert allowed(slower, "ana", "10.0.0.2", 3)


def test_one_address_cannot_try_every_account_even_with_a_login_of_its_own():
    slower, tries = Throttle(), 0
    for number in range(100):
        if allowed(slower, "eve", "10.6.6.6", 0):
            slower.succeeded("eve", "10.6.6.6")
        tries += allowed(slower, f"user{number}", "10.6.6.6", 0)
    assert tries == 20


def test_an_ipv6_network_counts_as_one_address():
    slower = Throttle()
    assert sum(allowed(slower, "ana", f"2001:db8::{host}", 0) for host in range(1, 20)) == 3


def test_right_passwords_are_never_slowed_and_old_failures_fade():
    slower = Throttle()
    for number in range(100):
        slower.begin(f"user{number % 50}", "10.0.0.1", 0)
        slower.succeeded(f"user{number % 50}", "10.0.0.1")
    for day in range(3):
        assert sum(allowed(slower, "ana", "10.0.0.1", day * 86400) for _ in range(9)) == 3


def test_its_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(throttle, "MAX_TRACKED", 100)
    slower = Throttle()
    for number in range(1000):
        allowed(slower, f"user{number}", f"10.0.{number // 250}.{number % 250}", 0)
    assert len(slower._counts) == 100
