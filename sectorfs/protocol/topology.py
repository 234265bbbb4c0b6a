"""The topology that is in force at the master."""

from sectorfs.wire.messages import Message, Request

NOTE = "#> "  # starts a comment that Sector wrote, and replaces each time


class PlacedSlave(Message, frozen=True):
    name: str
    host: str
    location: str


class TopologyInForce(Message, frozen=True):
    """The last good version of the topology file, and what it makes of the slaves."""

    text: str
    lines: dict[str, str]  # the location of each name, address or range in it
    slaves: list[PlacedSlave]
    warning: str  # why the file as it is now is not used

    def as_file(self) -> str:
        """Saving this as the topology file changes nothing, and keeps the admin's comments."""
        own = [line for line in self.text.splitlines() if not line.startswith(NOTE)]
        notes = [f"{slave.name} ({slave.host}) is at {slave.location}" for slave in self.slaves]
        notes += [f"Warning: {self.warning}"] if self.warning else []
        lines = own + [NOTE + " ".join(note.split()) for note in notes]
        return "".join(f"{line}\n" for line in lines)


class GetTopology(Request[TopologyInForce], frozen=True):
    pass
