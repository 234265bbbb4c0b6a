"""How bulk bytes travel between a program and a slave. The master decides, since it knows who is
at which site. These requests need no session."""

import enum

from sectorfs.wire.messages import Message, Request
from sectorfs.wire.tuning import Sysctl

REPORT_SECONDS = 1.0
MAX_LINKS = 1024  # in one message


class Transport(enum.StrEnum):
    """What carries a bulk connection."""

    UNIX = "unix"
    TCP = "tcp"
    PARALLEL_TCP = "parallel-tcp"
    SRT = "srt"


class LinkUse(Message, frozen=True):
    """How a program's link to one slave has lately performed."""

    slave: int
    transport: Transport
    round_trip: float  # seconds
    rate: float  # bytes a second, while it was busy
    moved: int = 0  # bytes since the last report
    eager: bool = False  # it would use more than it has


class Route(Message, frozen=True):
    """The master's instructions for one link."""

    far: bool = False  # the slave is at another site
    forced: Transport | None = None
    cap: int = 0  # bytes a second that this link may move until the next report; 0 is no limit
    ports: tuple[int, int] = (0, 0)  # the first and last UDP port for SRT


class ReportLinks(Request[list[Route]], frozen=True):
    """Sent every REPORT_SECONDS for the links in use. The answer has a route for each."""

    links: list[LinkUse]
    untuned: tuple[Sysctl, ...] = ()  # on the sender's host


class Rendezvous(Request[int], frozen=True):
    """Has a slave send to the sender's UDP port, and returns the port that it sends from.

    The sender then sends to that port, so neither firewall needs to accept an unknown peer.
    """

    slave: int
    port: int


class Meet(Request[int], frozen=True):
    """To a slave: its side of a Rendezvous."""

    host: str
    port: int
    ports: tuple[int, int]


class LinkStatus(Message, frozen=True):
    """One link, as `sector status` shows it."""

    source: str  # the program that reads or writes
    slave: str
    transport: Transport
    round_trip: float
    rate: float
    far: bool


class ListLinks(Request[list[LinkStatus]], frozen=True):
    """The links that were lately in use, those between sites first."""
