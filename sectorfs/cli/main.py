"""The commands of `sector`."""

import click

from sectorfs.base.version import VERSION
from sectorfs.cli.common import LazyGroup

COMMANDS = {
    "up": "sectorfs.cli.up:up",
    "down": "sectorfs.cli.up:down",
    "mount": "sectorfs.cli.mount:mount",
    "put": "sectorfs.cli.transfer:put",
    "get": "sectorfs.cli.transfer:get",
    "status": "sectorfs.cli.status:status",
    "clients": "sectorfs.cli.clients:clients",
    "evict": "sectorfs.cli.clients:evict",
    "topology": "sectorfs.cli.topology:topology",
    "scrub": "sectorfs.cli.admin:scrub",
    "fsck": "sectorfs.cli.admin:fsck",
    "snapshots": "sectorfs.cli.snapshots:snapshots",
    "drain": "sectorfs.cli.admin:drain",
    "forget": "sectorfs.cli.admin:forget",
    "shrink": "sectorfs.cli.admin:shrink",
    "rebalance": "sectorfs.cli.admin:rebalance",
    "restore": "sectorfs.cli.restore:restore",
    "move-metadata": "sectorfs.cli.metadata:move_metadata",
    "forget-standbys": "sectorfs.cli.metadata:forget_standbys",
    "install": "sectorfs.cli.systemd:install",
    "init": "sectorfs.cli.bootstrap:init",
    "token": "sectorfs.cli.bootstrap:token",
    "join": "sectorfs.cli.bootstrap:join",
    "disk": "sectorfs.cli.disks:disk",
    "address": "sectorfs.cli.addresses:address",
    "serve": "sectorfs.cli.systemd:serve",
    "login": "sectorfs.cli.login:login",
    "logout": "sectorfs.cli.login:logout",
    "passwd": "sectorfs.cli.login:passwd",
    "user": "sectorfs.cli.users:user",
    "group": "sectorfs.cli.groups:group",
    "cert": "sectorfs.cli.trust:cert",
    "allow-slaves": "sectorfs.cli.trust:allow_slaves",
    "audit": "sectorfs.cli.trust:audit",
}
HEADINGS = {
    "up": "Try it on one machine",
    "mount": "Use files",
    "status": "Look after a cluster",
    "install": "Set up hosts",
    "login": "Accounts and trust",
    "completion": "Shells",
}


@click.group("sector", cls=LazyGroup, lazy=COMMANDS, headings=HEADINGS)
@click.version_option(VERSION, prog_name="sector")
def main() -> None:
    """Run, mount and look after a Sector cluster.

    To try one on this machine: sector up
    """
