"""How bulk bytes travel between a program and a slave. The master decides, since it knows who is
at which site. These requests need no session."""

import enum

from sectorfs.wire.messages import Message, Request
from sectorfs.wire.tuning import Sysctl

REPORT_SECONDS = 1.0
MAX_LINKS = 1024  # in one message


class Transport(enum.StrEnum):
    UNIX = "unix"
    TCP = "tcp"
    PARALLEL_TCP = "parallel-tcp"
    SRT = "srt"


class LinkUse(Message, frozen=True):
    slave: int
    transport: Transport
    round_trip: float  # seconds
    rate: float  # bytes a second, while it was busy
    moved: int = 0  # bytes since the last report
    eager: bool = False  # it would use more than it has


class Route(Message, frozen=True):
    far: bool = False  # the slave is at another site
    forced: Transport | None = None
    cap: int = 0  # bytes a second that this link may move until the next report; 0 is no limit
    ports: tuple[int, int] = (0, 0)  # the first and last UDP port for SRT


class ReportLinks(Request[list[Route]], frozen=True):
    """Sent every REPORT_SECONDS for the links in use. The answer has a route for each."""

    links: list[LinkUse]
    untuned: tuple[Sysctl, ...] = ()  # on the sender's host


class Rendezvous(Request[int], frozen=True):
    """Has a slave call the sender's UDP port, and returns the port that it calls from.

    The sender calls that port in turn, so neither firewall need let a stranger in.
    """

    slave: int
    port: int


class Meet(Request[int], frozen=True):
    """To a slave: its side of a Rendezvous."""

    host: str
    port: int
    ports: tuple[int, int]


class LinkStatus(Message, frozen=True):
    source: str  # the program that reads or writes
    slave: str
    transport: Transport
    round_trip: float
    rate: float
    far: bool


class ListLinks(Request[list[LinkStatus]], frozen=True):
    """The links that were lately in use, those between sites first."""
