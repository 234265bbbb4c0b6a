"""What programs do in the mounts. Each workload checks the promises that its calls rely on."""

from tests.simulation.workloads.appends import Appends
from tests.simulation.workloads.builds import Builds
from tests.simulation.workloads.contests import Contests
from tests.simulation.workloads.evictions import Evictions
from tests.simulation.workloads.files import Files
from tests.simulation.workloads.folders import Folders
from tests.simulation.workloads.handovers import Handovers
from tests.simulation.workloads.locks import Locks
from tests.simulation.workloads.names import Names
from tests.simulation.workloads.once import Once
from tests.simulation.workloads.scans import Scans
from tests.simulation.workloads.snapshots import Snapshots
from tests.simulation.workloads.undoing import Undoing

WORKLOADS = {
    kind.__name__.lower(): kind
    for kind in (
        Files,
        Folders,
        Appends,
        Handovers,
        Locks,
        Contests,
        Once,
        Names,
        Builds,
        Scans,
        Snapshots,
        Undoing,
        Evictions,
    )
}
