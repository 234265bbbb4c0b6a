"""What sphered, Dask's scheduler and its workers' hosts say, besides sphered.model.protocol."""

from sectorfs.wire.messages import Message, Request


class WorkerInvitation(Message, frozen=True):
    """To the workers, through Dask. It holds for as long as sphered keeps listening for them."""

    id: str  # not secret: it is in the names of Dask's tasks
    secret: str
    address: str  # at which sphered listens
    ca: bytes
    identity: bytes  # of the role `dask`
    slaves: dict[str, str]  # the address of each

    def __repr__(self) -> str:
        return f"<invitation {self.id}>"  # Dask logs the arguments of what fails


class WorkerList(Message, frozen=True):
    """From the scheduler."""

    workers: list[str]
    complaints: dict[str, str]  # why a worker's host last ended, if it failed


class Introduction(Message, frozen=True):
    secret: str
    name: str
    slave: str  # beside which it runs, if any


class Introduce(Request[Introduction], frozen=True):
    """To a host that has dialled sphered."""
