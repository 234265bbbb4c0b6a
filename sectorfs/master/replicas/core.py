"""The parts that decide, put together. None does I/O beyond the store, or reads a clock."""

from collections.abc import Callable, Iterable

from sectorfs.auth.tickets import Signer
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.catalog import Catalog
from sectorfs.master.replicas.families import Families
from sectorfs.master.replicas.grants import Grants
from sectorfs.master.replicas.ledger import Ledger
from sectorfs.master.replicas.policies import Policies
from sectorfs.master.replicas.reconciler import Reconciler
from sectorfs.master.replicas.repair import Planner
from sectorfs.master.replicas.roster import Roster


class Core:
    def __init__(self, store: Store, tree: Tree, signer: Signer, roster: Roster, rate: int) -> None:
        self.store = store
        self.tree = tree
        self.signer = signer
        self.roster = roster
        # Other parts of the master add to `sector status` through these.
        self.warning_sources: list[Callable[[], Iterable[str]]] = []
        self.grants = grants = Grants(store)
        self.catalog = catalog = Catalog(store)
        self.policies = policies = Policies(store, tree, catalog, roster)
        self.families = families = Families(tree, catalog)
        self.ledger = Ledger(store, tree, signer, roster, catalog, grants, policies, families)
        self.planner = Planner(store, roster, catalog, policies, families, rate)
        self.reconciler = Reconciler(store, roster, catalog, grants, self.planner)
