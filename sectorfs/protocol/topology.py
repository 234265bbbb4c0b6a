"""The topology that is in force at the master."""

from sectorfs.protocol.disks import host_name
from sectorfs.wire.messages import Message, Request

NOTE = "#> "  # starts a comment that Sector wrote, and replaces each time


class PlacedSlave(Message, frozen=True):
    name: str
    host: str
    location: str
    failure_domain: str = ""


class TopologyInForce(Message, frozen=True):
    """The last good version of the topology file, and what it makes of the slaves."""

    text: str
    lines: dict[str, str]  # the location of each name, address or range in it
    slaves: list[PlacedSlave]
    warning: str  # why the file as it is now is not used

    def unused(self) -> list[str]:
        """The names that match no slave: they are misspelt, or their hosts have yet to join."""
        known = {
            name.lower()
            for slave in self.slaves
            for name in (host_name(slave.name), slave.host, slave.failure_domain)
        }
        return [subject for subject in self.lines if "/" not in subject and subject not in known]

    def as_file(self) -> str:
        """Saving this as the topology file changes nothing, and keeps the admin's comments."""
        own = [line for line in self.text.splitlines() if not line.startswith(NOTE)]
        notes = [f"{slave.name} ({slave.host}) is at {slave.location}" for slave in self.slaves]
        notes += [
            f"no slave is called {name}, so its line places nothing" for name in self.unused()
        ]
        notes += [f"Warning: {self.warning}"] if self.warning else []
        lines = own + [NOTE + " ".join(note.split()) for note in notes]
        return "".join(f"{line}\n" for line in lines)


class GetTopology(Request[TopologyInForce], frozen=True):
    pass
