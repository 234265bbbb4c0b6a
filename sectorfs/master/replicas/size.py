"""How many slaves and hosts the cluster is meant to have.

The default count of copies follows this, and not the slaves that happen to be left. So losing
slaves never lowers what counts as safe: only an admin does, with `sector shrink`.
"""

import msgspec

from sectorfs.master.meta.store.store import Store
from sectorfs.protocol.cluster import ExpectedSize

_SETTING = "cluster_size"


def stored_size(store: Store) -> ExpectedSize:
    if stored := store.setting(_SETTING):
        return msgspec.msgpack.decode(stored, type=ExpectedSize)
    if not store.row("SELECT 1 FROM slaves WHERE forgotten = 1 OR draining = 1"):
        return ExpectedSize(0, 0)
    # Slaves left before sizes were recorded, so every name that ever joined counts.
    rows = store.rows("SELECT name, failure_domain FROM slaves ORDER BY id")
    hosts: dict[str, str] = dict(rows)
    return ExpectedSize(len(hosts), len(set(hosts.values())))


def store_size(store: Store, size: ExpectedSize) -> None:
    store.set_setting(_SETTING, msgspec.msgpack.encode(size))


def grown(size: ExpectedSize, slaves: int, hosts: int) -> ExpectedSize:
    accepted = size.one_host_accepted and hosts <= 1
    return ExpectedSize(max(size.slaves, slaves), max(size.hosts, hosts), accepted)
