"""Names that are data: they stand in databases, backups, jobs' work files, specs or metrics.

The literals here are what released versions wrote. When a rename fails a test, keep the stored
name in the source (sectorfs/wire/messages.py says how), and leave the literal alone. Classes are
found by searching the source, so they may move and be renamed freely.
"""

import importlib
import importlib.util
import pkgutil

import msgspec
import pytest

import sectorfs
import sphered
from sectorfs.cli.local_cluster import MODULES
from sectorfs.wire.messages import Request, wire_name
from sphered.api import calls, mailbox

# Labels of metrics, words in the audit log and, for drivers, part of their replay keys.
# A name leaves this list only together with its request.
REQUESTS = """
    Register Heartbeat ListExtents CheckExtents DeleteExtents CopyExtents ListSlaves ListReplicas
    ListTroubled GetStatus ForeseeOutage Drain WatchDrain Forget Shrink ForgetStandbys StartChore
    WatchChore Probe Read Share Write BuildExtent PutBlob GetBlob ListBlobs DeleteBlobs OpenGrant
    RenewGrant CloseGrant Place Open Create Close Abandon GetLayout GetLayouts TakeLease
    ReleaseLease RecallLease Commit Assemble SetLock CancelLockWait FindConflict
    LeaseFolders TakeInodeRange ReserveSpace ApplyBatch CloseMany EmptyFiles
    WatchRuns ClaimRun WriteResult PublishOutput CheckOutput
    InheritGroup ReportLinks Rendezvous Meet ListLinks Lookup Resolve GetAttr SetAttr MakeNode
    ReadLink Link Remove RemoveTree Rename ListFolder ListFolders GetXattr ListXattrs SetXattr
    GetSpace WatchPolicy WatchRevoked ReportAudit ReadAudit GetCa Login Join Renew ChangePassword
    AddAccount ChangeAccount RemoveAccount ChangeRules MakeToken Revoke GetOverview OpenSession
    Reassert EndSession Invalidate Announce WatchServices RunTask EndJob DescribeHost Progress
    Locate Retarget DriverCall DescribeJob OpenStream MakeStream ListParts ReadStream
    ReportUse ListClients DescribeClient EvictClient GetRoster
    StartStage RunStage WatchStage Publish Release WriteFile ReadFile
"""

PROGRAM_TAGS = "Command Udf Driver Survey MakeIndex"

TOTALS = "name attempts done duplicates retries failed busy bytes_read bytes_local bytes_written"

# The keys of what is stored as a map.
MAPS = {
    "replies: an opened file": "handle attr layout lease",
    "replies: a layout": "start end slices slaves",
    "replies: a slave": "id name host port location socket failure_domain",
    "replies: a lease": "fence attr placement",
    "replies: a placement": "slaves copies near_disks",
    "replies: a batch": "opened reservations near_quota",
    "runs": "id file_name name spec owner submitted claimed refusal cancelled published "
    "mount_point first_round",
    "standing": "first inputs outputs awaits_files",
    "job notes: a run's facts": "segment_sizes inputs",
    "sessions: a client": "process address mount_point started",
    "sessions: a client's process": "host user uid program pid version",
    "settings: standbys": "timeline names promoted synchronous_names",
    "settings: the cluster's size": "slaves hosts one_host_accepted",
    "settings: the policy": "version cluster accounts barred_uids accounts_required slave_ranges "
    "revoked key_generation recovery_public_key sealed_state revoked_slaves revoked_masters "
    "named_gids",
    "backup: a series": "id schema follows postgres",
    "backup: a notice": "series position",
    "backup: a manifest": "series time inodes parts",
    "backup: the head": "manifest tail",
    "security: the state": "format cluster ca_key ca recovery_public_key version accounts "
    "password_hashes barred_uids accounts_required slave_ranges members invitations "
    "key_generation groups",
    "security: an account": "name uid gid groups read write jobs addresses lineage",
    "security: a member": "role name lineage expires revoked",
    "security: an invitation": "role name expires",
    "credentials": "cluster role name renew_after",
    "a slave's label": "version cluster slave id salt",
    "job notes: a segment": "size data lengths side_data side_files checksum shape header "
    "open_line value failure skipped bytes_read bytes_local bytes_written cpu_seconds "
    "peak_memory keys digests durable",
    "job notes: a shape": "records size text multiline unframed form dialect key doubtful_header "
    "key_form",
    "job notes: a dialect": "separator quoting spaced row_names",
    "job notes: the plan": "slots nodes",
    "job notes: unpublished outputs": "drafts",
    "job notes: pinned inputs": "files clones",
    "job record": "hosts stages bars undrawn flows incidents more_incidents take_overs",
    "job record: a host": f"location slots {TOTALS}",
    "job record: a stage": f"start end durations slowest {TOTALS}",
    "an index's stamp": "file index",
    "an index's stamp: a file": "ino version mtime",
    "replay keys: opening a stream": "paths key",
    "replay keys: making a stream": "parts key",
    "replay keys: starting a stage": "stage inputs tasks only like final copies key",
    "replay keys: a stage's input": "stream keep whole",
    "replay keys: a stage": "command udf app params name records segment_size buckets combiner "
    "with output_header max_failures files ok_exit timeout memory cpus speculate key encoding "
    "separator quoting skip_lines header_rows environment read env tasks sweep keep retries",
    "replay keys: publishing": "streams path merge overwrite key part_name",
}

# What is stored as an array. The names here stand only for the order of the fields.
ROWS = {
    "replies: a grant": "id expires signature",
    "replies: a handle": "number ino readable writable uid signature",
    "replies: attributes": "ino mode nlink uid gid rdev size allocated atime mtime ctime version "
    "has_xattrs btime flags acl default_acl capability",
    "replies: a slice": "position length extent offset slaves ticket",
    "replies: a ticket": "start end expires signature",
    "drafts and runs: a caller": "uid gid groups umask",
    "locks": "session lock",
    "locks: a lock": "kind owner start end pid flock",
    "a token": "security role name ca_digest secret",
    "job notes: a pinned file": "name relative mode size index_size index_fault identities",
    "job notes: an identity": "content ino version",
    "standing: watched names": "folder kind pattern",
    "job record: an incident": "bar what why",
    "job record: an attempt": "host lane stage start length segment cause ending away count",
    "job record: a flow": "source target read written",
}

# These define no message, and are slow to import or start a program.
NOT_SEARCHED = {"__main__", "mount", "dask", "fsspec", "postgres"}


def classes_in(package):
    for found in pkgutil.iter_modules(package.__path__):
        if found.name not in NOT_SEARCHED:
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            for value in vars(module).values():
                if isinstance(value, type) and value.__module__ == module.__name__:
                    yield value
            if found.ispkg:
                yield from classes_in(module)


@pytest.fixture(scope="module")
def classes():
    return {*classes_in(sectorfs), *classes_in(sphered)}


@pytest.fixture(scope="module")
def structs(classes):
    return [kind for kind in classes if issubclass(kind, msgspec.Struct)]


def unmatched(stored, layouts):
    present = {" ".join(fields) for fields in layouts}
    return {place: fields for place, fields in stored.items() if fields not in present}


def test_requests_keep_their_wire_names(structs):
    names = [wire_name(kind) for kind in structs if issubclass(kind, Request)]
    assert set(REQUESTS.split()) - set(names) == set()
    assert len(names) == len(set(names))


def test_a_renamed_request_states_its_wire_name_for_itself_alone():
    class Renamed(Request[None], frozen=True):
        WIRE_NAME = "Original"

    class Derived(Renamed, frozen=True):
        pass

    assert (wire_name(Renamed), wire_name(Derived)) == ("Original", "Derived")


def test_programs_keep_their_tags(structs):
    assert set(PROGRAM_TAGS.split()) <= {kind.__struct_config__.tag for kind in structs}


def test_stored_maps_keep_their_keys(structs):
    maps = [kind for kind in structs if not kind.__struct_config__.array_like]
    assert unmatched(MAPS, [kind.__struct_encode_fields__ for kind in maps]) == {}


def test_stored_arrays_keep_their_order(classes, structs):
    rows = [kind.__struct_encode_fields__ for kind in structs if kind.__struct_config__.array_like]
    tuples = [kind._fields for kind in classes if issubclass(kind, tuple)]
    assert unmatched(ROWS, rows + tuples) == {}


def test_functions_that_queued_specs_name_stay_where_they_are():
    names = [mailbox.RELAY, calls.CALL, calls.COMBINE]
    assert names == [
        "sphered.api.relay:main",
        "sphered.api.calls:call",
        "sphered.api.calls:combine",
    ]
    for name in names:
        assert callable(pkgutil.resolve_name(name))


def test_modules_that_are_run_by_name_stay_where_they_are():
    services = ["sectorfs.securityd", "sectorfs.master", "sectorfs.slave", "sphered.spe", "sphered"]
    assert set(services) <= set(MODULES.values())
    for name in [*services, "sectorfs.cli", "sphered.udf"]:
        assert importlib.util.find_spec(f"{name}.__main__")
