"""A namespace for each site, and a routed link between each pair of sites.

Site N owns the addresses 10.77.N.1 to 10.77.N.8. Nothing is joined to the machine's own network.
Delay and loss come from wirefilter between two tap devices, since many kernels lack netem; a
link with neither is a veth pair.
"""

import contextlib
import ctypes
import itertools
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

HOSTS_PER_SITE = 8
CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Link:
    round_trip_ms: float = 0
    loss_percent: float = 0  # each way
    mbits: float = 0  # each way; 0 is unlimited
    emulated: bool = False  # through wirefilter even with no delay or loss, for a fair comparison


def run(*command: object, stdin: str | None = None) -> None:
    subprocess.run([str(word) for word in command], input=stdin, text=True, check=True)


class Testbed:
    __test__ = False

    def __init__(self, sites: int, link: Link | None = None) -> None:
        self.sites = range(1, sites + 1)
        self.link = link or Link()
        self._name = f"sector-{os.urandom(3).hex()}"
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self._cleanup:
            for site in self.sites:
                self._add_site(site)
            for pair in itertools.combinations(self.sites, 2):
                self._join(*pair)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def namespace(self, site: int) -> str:
        return f"{self._name}-{site}"

    def address(self, site: int, host: int = 1) -> str:
        return f"10.77.{site}.{host}"

    def network(self, site: int) -> str:
        return f"10.77.{site}.0/24"

    def prefix(self, site: int) -> list[str]:
        """Runs the command that follows at a site. Unlike `ip netns exec`, it shares mounts."""
        return ["nsenter", f"--net=/run/netns/{self.namespace(site)}"]

    @contextlib.contextmanager
    def inside(self, site: int) -> Iterator[None]:
        """Sockets that this thread opens, and processes that it starts, are at the site."""
        libc = ctypes.CDLL(None, use_errno=True)
        with (
            open("/proc/thread-self/ns/net") as home,
            open(f"/run/netns/{self.namespace(site)}") as there,
        ):
            if libc.setns(there.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter the site's namespace")
            try:
                yield
            finally:
                libc.setns(home.fileno(), CLONE_NEWNET)

    def cut(self, site: int, other: int | None = None) -> None:
        """Silently drops all that passes between a site and another, or all others."""
        for there in [other] if other else self._others(site):
            self._drop(site, f'iifname "to-{there}"')
            self._drop(there, f'iifname "to-{site}"')

    def block_udp(self) -> None:
        for site in self.sites:
            self._drop(site, 'iifname "to-*" meta l4proto udp')

    def heal(self) -> None:
        for site in self.sites:
            run(*self.prefix(site), "nft", "flush", "ruleset")

    def bytes_sent(self, site: int, other: int) -> int:
        with self.inside(site):
            devices = Path("/proc/thread-self/net/dev").read_text().splitlines()
        counters = next(line for line in devices if f"to-{other}:" in line).split(":")[1]
        return int(counters.split()[8])

    def _others(self, site: int) -> list[int]:
        return [other for other in self.sites if other != site]

    def _drop(self, site: int, match: str) -> None:
        rules = (
            "add table inet faults\n"
            "add chain inet faults input { type filter hook input priority 0; }\n"
            f"add rule inet faults input {match} drop\n"
        )
        run(*self.prefix(site), "nft", "-f", "-", stdin=rules)

    def _ip(self, site: int, *commands: str) -> None:
        run("ip", "-n", self.namespace(site), "-batch", "-", stdin="\n".join(commands))

    def _add_site(self, site: int) -> None:
        run("ip", "netns", "add", self.namespace(site))
        self._cleanup.callback(run, "ip", "netns", "delete", self.namespace(site))
        hosts = [self.address(site, host + 1) for host in range(HOSTS_PER_SITE)]
        self._ip(site, "link set lo up", *(f"address add {host}/32 dev lo" for host in hosts))

    def _join(self, left: int, right: int) -> None:
        if self.link.round_trip_ms or self.link.loss_percent or self.link.emulated:
            self._join_by_wirefilter(left, right)
        else:
            far_end = f"peer name to-{left} netns {self.namespace(right)}"
            self._ip(left, f"link add name to-{right} type veth {far_end}")
        for here, there in ((left, right), (right, left)):
            if self.link.mbits:
                self._limit_arrivals(here, there)
            device = f"to-{there}"
            self._ip(
                here,
                f"link set {device} address {_mac(here, there)} txqueuelen 10000 up",
                f"neighbour add {self.address(there)} lladdr {_mac(there, here)} dev {device}",
                f"route add {self.network(there)} via {self.address(there)} dev {device} onlink"
                f" src {self.address(here)}",
            )

    def _limit_arrivals(self, here: int, there: int) -> None:
        """Puts the bottleneck at the far end of the wire. In the sender's own queue, Linux would
        hold TCP to a few packets, which no router does."""
        wire, queue, bridge = f"wire-{there}", f"queue-{there}", f"bridge-{there}"
        self._ip(
            here,
            f"link set to-{there} down",
            f"link set to-{there} name {wire}",
            f"link add name {queue} type veth peer name to-{there}",
            f"link add name {bridge} type bridge",
            f"link set {wire} txqueuelen 10000 master {bridge} up",
            f"link set {queue} master {bridge} up",
            f"link set {bridge} up",
        )
        burst = max(int(self.link.mbits * 1e6 / 8 * 0.004), 32_000)
        shaping = f"tbf rate {self.link.mbits}mbit burst {burst} latency 50ms"
        run(*self.prefix(here), "tc", "qdisc", "add", "dev", queue, "root", *shaping.split())

    def _join_by_wirefilter(self, left: int, right: int) -> None:
        # wirefilter splits its argument at the first colon, so the first tap is named in a file.
        folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        (folder / "near").write_text(f"tap://to-{right}\n")
        wire = subprocess.Popen(
            [
                *self.prefix(left),
                *("wirefilter", "-v", f"{folder}/near:tap://far"),
                *("-d", str(self.link.round_trip_ms / 2), "-l", str(self.link.loss_percent)),
            ],
            stdin=subprocess.PIPE,  # it ends when this closes, so it never outlives us
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._cleanup.enter_context(wire)
        self._cleanup.callback(wire.kill)
        while " far:" not in Path(f"/proc/{wire.pid}/net/dev").read_text():
            if wire.poll() is not None:
                raise OSError("wirefilter could not make its tap devices")
            time.sleep(0.01)
        self._ip(left, "link set far down", f"link set far netns {self.namespace(right)}")
        self._ip(right, f"link set far name to-{left}")


def _mac(here: int, there: int) -> str:
    return f"02:77:00:00:{here:02x}:{there:02x}"
