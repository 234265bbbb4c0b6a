"""The state of all slaves and copies, held by the parts that decide.

None of these parts does I/O beyond the store, or reads a clock, so they run in simulations.
"""

from sectorfs.auth.tickets import Signer
from sectorfs.master.meta.store.store import Store
from sectorfs.master.meta.tree import Tree
from sectorfs.master.replicas.affinity import Affinities
from sectorfs.master.replicas.catalog import Catalog
from sectorfs.master.replicas.extent_manager import ExtentManager
from sectorfs.master.replicas.grants import GrantTable
from sectorfs.master.replicas.policies import Policies
from sectorfs.master.replicas.reconciler import Reconciler
from sectorfs.master.replicas.registry import SlaveRegistry
from sectorfs.master.replicas.repair import RepairPlanner
from sectorfs.master.replicas.shortage import SpaceShortage


class ReplicaState:
    """Builds the parts that decide, and gives the rest of the package access to them."""

    def __init__(
        self, store: Store, tree: Tree, signer: Signer, registry: SlaveRegistry, rate: int
    ) -> None:
        self.store = store
        self.tree = tree
        self.signer = signer
        self.registry = registry
        self.grants = grants = GrantTable(store)
        self.catalog = catalog = Catalog(store)
        self.policies = policies = Policies(store, tree, catalog, registry)
        self.affinities = affinities = Affinities(tree, catalog)
        self.shortage = shortage = SpaceShortage(store, tree, registry)
        self.extent_manager = ExtentManager(
            store, tree, signer, registry, catalog, grants, policies, affinities, shortage
        )
        self.planner = RepairPlanner(store, registry, catalog, policies, affinities, rate)
        self.reconciler = Reconciler(store, registry, catalog, grants, self.planner)
