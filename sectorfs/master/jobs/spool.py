"""The parts of the master's side of the spool, and the handler of each of sphered's requests."""

import trio

from sectorfs.master.config import MasterConfig
from sectorfs.master.fs.filesystem import MasterFileSystem
from sectorfs.master.jobs.claims import Claims
from sectorfs.master.jobs.dependencies import Dependencies
from sectorfs.master.jobs.outputs import Outputs
from sectorfs.master.jobs.pipelines import PipelineRequests
from sectorfs.master.jobs.runs import RunTable
from sectorfs.master.jobs.specs import Specs
from sectorfs.master.jobs.standing import StandingJobs
from sectorfs.master.meta.changes import SecurityPolicyChanged
from sectorfs.master.sessions.dispatcher import SessionDispatcher
from sectorfs.master.sessions.sessions import Sessions
from sectorfs.protocol import jobs, pipelines


def add_spool(
    fs: MasterFileSystem,
    sessions: Sessions,
    dispatcher: SessionDispatcher,
    config: MasterConfig,
    nursery: trio.Nursery,
) -> None:
    """Makes `.jobs` a spool: subscribes to the change records, and adds sphered's routes."""
    runs = RunTable(fs.store)
    standing = StandingJobs(fs, sessions, runs, config)
    specs = Specs(fs, runs, standing, config)
    specs.make_all_private()
    outputs = Outputs(fs.tree, fs.links, fs.names, fs.xattrs, fs.trash, fs.tree_intake, fs.quotas)
    claims = Claims(fs.tree, fs.access, runs, outputs, fs.links, fs.assembly, standing)
    fs.store.changes.subscribe(SecurityPolicyChanged, claims.review)
    fs.quotas.uncommitted.fail_jobs = runs.refuse_running
    dispatcher.add_waiting(jobs.WatchRuns, claims.watch)
    dispatcher.add(jobs.ClaimRun, claims.claim)
    dispatcher.add(jobs.WriteResult, claims.write_result)
    dispatcher.add(jobs.CheckOutput, claims.check_output)
    dispatcher.add(jobs.InheritGroup, claims.inherit_group)
    dispatcher.add(jobs.PublishOutput, claims.publish)

    dependencies = Dependencies(fs.tree, runs, specs, standing)
    requests = PipelineRequests(fs.tree, claims, standing, dependencies)
    dispatcher.add(pipelines.MakeStanding, requests.make_standing)
    dispatcher.add(pipelines.WatchNames, requests.watch_names)
    dispatcher.add(pipelines.FindUnsettled, requests.find_unsettled)
    dispatcher.add(pipelines.PostponeRound, requests.postpone)
    dispatcher.add_waiting(pipelines.AwaitJobs, requests.await_jobs)
    nursery.start_soon(standing.run)
