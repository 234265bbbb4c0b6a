"""`sector status`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from sectorfs.base.sizes import counted, format_size
from sectorfs.cli.common import (
    config_option,
    json_option,
    run_with_client,
    table,
)
from sectorfs.cli.status_roster import describe_roster, roster_as_json
from sectorfs.cli.status_source import get_report
from sectorfs.errors import quoted
from sectorfs.protocol.cluster import (
    Amount,
    ClusterStatus,
    ForeseeOutage,
    Health,
    Outage,
)
from sectorfs.protocol.services import StatusReport

NEAR_LINKS_SHOWN = 20


@click.command()
@config_option
@json_option
@click.option(
    "--check", is_flag=True, help="Exit 0 only if the data is healthy and there is no warning."
)
@click.option(
    "--without",
    multiple=True,
    metavar="PLACE",
    help="Say what would be lost, or down to one copy, without this site, rack, host or "
    "slave. Exits 0 if nothing would. May be repeated.",
)
def status(config: Path | None, as_json: bool, check: bool, without: tuple[str, ...]) -> None:
    """Show the masters, the slaves and other services, and the health of the data.

    For a user who may not read this host's credentials, it asks through the mount.

    \b
    sector status
    sector status --check
    sector status --without /site-1/rack-2
    """
    if check and without:
        raise click.UsageError("give --check or --without, not both")
    if not without:
        report = get_report(config)
        click.echo(json.dumps(status_as_json(report), indent=2) if as_json else describe(report))
        state = report.cluster
        if check and (overall_health(state) is not Health.HEALTHY or state.warnings):
            raise SystemExit(1)
        return
    outage = run_with_client(
        config,
        lambda client: client.call(ForeseeOutage(list(without))),
        "--without cannot ask through the mount",
    )
    click.echo(json.dumps(outage_as_json(outage), indent=2) if as_json else describe_outage(outage))
    if not is_safe(outage):
        raise SystemExit(1)


def overall_health(state: ClusterStatus) -> Health:
    return next((h for h in reversed(Health) if state.health[h].extents), Health.HEALTHY)


def is_safe(outage: Outage) -> bool:
    return not outage.lost.extents and not outage.single.extents


def status_as_json(report: StatusReport) -> dict[str, Any]:
    state, links = report.cluster, report.links
    slaves = [
        {
            "name": slave.info.name,
            "state": slave.state,
            "location": slave.info.location,
            "host": slave.info.host,
            "failure_domain": slave.info.failure_domain,
            "port": slave.info.port,
            "total": slave.vitals.total,
            "free": slave.vitals.free,
            "stored": slave.stored,
            "extents": slave.extents,
            "quarantined": slave.quarantined,
            "load": slave.vitals.load,
            "fault": slave.vitals.fault,
        }
        for slave in state.slaves
    ]
    return {
        "health": overall_health(state),
        **roster_as_json(report.roster),
        "slaves": slaves,
        "links": [msgspec.structs.asdict(link) for link in links],
        "data": msgspec.to_builtins(state.health),
        "trash": msgspec.to_builtins(state.trash),
        "copying": state.copying,
        "deleting": state.deleting,
        "warnings": state.warnings,
    }


def outage_as_json(outage: Outage) -> dict[str, Any]:
    def part(amount: Amount, files: list[bytes]) -> dict[str, Any]:
        return {**msgspec.to_builtins(amount), "files": [os.fsdecode(path) for path in files]}

    return {
        "safe": is_safe(outage),
        "slaves": outage.slaves,
        "lost": part(outage.lost, outage.lost_files),
        "single": part(outage.single, outage.single_files),
    }


def describe(report: StatusReport) -> str:
    state, links = report.cluster, report.links
    slaves = [
        (
            slave.info.name,
            slave.state,
            slave.info.location,
            format_size(slave.stored),
            *(
                ("-", "-", "-")
                if slave.state in ("down", "revoked")
                else (
                    format_size(slave.vitals.free),
                    format_size(slave.vitals.total),
                    str(slave.vitals.load),
                )
            ),
            slave.info.failure_domain,
        )
        for slave in state.slaves
    ]
    header = ("SLAVE", "STATE", "LOCATION", "STORED", "FREE", "SIZE", "LOAD", "HOST")
    shown = [link for link in links if link.far]
    shown += [link for link in links if not link.far][:NEAR_LINKS_SHOWN]
    rows = [
        (
            link.source,
            link.slave,
            link.transport,
            f"{link.round_trip * 1000:.1f} ms",
            f"{link.rate * 8 / 1e6:.0f} Mbit/s" if link.rate else "-",
        )
        for link in shown
    ]
    data = [f"{_amount(amount)} {name}" for name, amount in state.health.items() if amount.extents]
    summary = [f"Data: {'; '.join(data) or 'none yet'}"]
    if state.trash.files:
        files = counted(state.trash.files, "file")
        summary.append(f"Trash: {format_size(state.trash.size)} in {files}")
    if state.copying or state.deleting:
        copies = counted(state.copying, "copy", "copies")
        summary.append(f"Under way: {copies}, {counted(state.deleting, 'deletion')}")
    summary += [f"Warning: {warning}" for warning in state.warnings]
    parts = [
        _table(header, slaves) or "No slave has joined yet.",
        _table(("FROM", "TO", "TRANSPORT", "ROUND TRIP", "RATE"), rows),
        describe_roster(report.roster),
        "\n".join(summary),
    ]
    return "\n\n".join(filter(None, parts))


def describe_outage(outage: Outage) -> str:
    lines = [f"Without {', '.join(outage.slaves)}:"]
    for fate, amount, files in (
        ("would be lost", outage.lost, outage.lost_files),
        ("would be down to one copy", outage.single, outage.single_files),
    ):
        if amount.extents:
            lines.append(f"{_amount(amount)} {fate}{', such as:' if files else ''}")
            lines += [f"  {quoted(path)}" for path in files]
    lines.append("Safe: no data would be at risk." if is_safe(outage) else "Not safe.")
    return "\n".join(lines)


def _amount(amount: Amount) -> str:
    return f"{format_size(amount.size)} in {counted(amount.extents, 'extent')}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return table([header, *rows]) if rows else ""
