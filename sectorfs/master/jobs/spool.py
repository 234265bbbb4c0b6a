"""The parts of the master's side of the spool, and the handler of each of sphered's requests."""

from sectorfs.master.config import MasterConfig
from sectorfs.master.fs.filesystem import MasterFileSystem
from sectorfs.master.jobs.claims import Claims
from sectorfs.master.jobs.outputs import Outputs
from sectorfs.master.jobs.runs import RunTable
from sectorfs.master.jobs.specs import Specs
from sectorfs.master.meta.changes import SecurityPolicyChanged
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.protocol import jobs


def add_spool(fs: MasterFileSystem, dispatcher: SessionDispatcher, config: MasterConfig) -> None:
    """Makes `.jobs` a spool: subscribes to the change records, and adds sphered's routes."""
    runs = RunTable(fs.store)
    Specs(fs, runs, config).make_all_private()
    outputs = Outputs(fs.tree, fs.links, fs.names, fs.xattrs)
    claims = Claims(fs.tree, fs.access, runs, outputs, fs.links, fs.assembly)
    fs.store.changes.subscribe(SecurityPolicyChanged, claims.review)
    dispatcher.add_waiting(jobs.WatchRuns, claims.watch)
    dispatcher.add(jobs.ClaimRun, claims.claim)
    dispatcher.add(jobs.WriteResult, claims.write_result)
    dispatcher.add(jobs.CheckOutput, claims.check_output)
    dispatcher.add(jobs.InheritGroup, claims.inherit_group)
    dispatcher.add(jobs.PublishOutput, claims.publish)
