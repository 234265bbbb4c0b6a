"""sphered's config file."""

import ipaddress
import re
from pathlib import Path

from sectorfs.base.addresses import split_address
from sectorfs.base.config import Config

_ADDRESS = r"(?:[\w.-]+|\[[\w:.%-]+\]):([0-9]{1,5})"


class SpheredConfig(Config, frozen=True):
    """The keys of sphered's config file, which docs/configuration.md describes."""

    masters: list[str]
    credentials: Path
    security: str = ""
    mount_points: list[str] = []  # where hosts mount the cluster, so that specs may name them
    max_jobs: int = 64  # running at once; the others stay queued
    max_jobs_per_user: int = 16

    dask_scheduler: str = ""  # tcp://HOST:PORT or tls://HOST:PORT; without it, no job uses Dask
    dask_users: list[int | str] = []  # uids, or names on this host
    dask_credentials: Path | None = None  # of the role `dask`, which its workers are given
    dask_tls_ca: Path | None = None
    dask_tls_identity: Path | None = None  # a client's key and certificate, under Dask's CA
    dask_trust_network: bool = False  # let a tcp:// scheduler be on another host
    dask_listen: str = ""  # where workers dial; by default any port, facing the scheduler
    dask_location: str = ""  # /site/rack of the workers that are beside no slave

    @property
    def would_expose_dask_key(self) -> bool:
        """Whether the key would leave this host unencrypted, without the admin's consent."""
        scheme, _, address = self.dask_scheduler.rpartition("://")
        if scheme == "tls" or self.dask_trust_network:
            return False
        host = split_address(address)[0]
        try:
            return not ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host != "localhost"

    def __post_init__(self) -> None:
        for key, scheme, example in (
            ("dask_scheduler", "(?:tcp://|tls://)?", "tls://10.2.0.1:8786"),
            ("dask_listen", "", "10.1.0.1:7504"),
        ):
            match = re.fullmatch(scheme + _ADDRESS, value := getattr(self, key))
            if value and not (match and int(match[1]) <= 65535):
                raise ValueError(f"the key {key!r} has {value[:80]!r}: write it as {example}")
        if self.dask_listen.startswith(("0.0.0.0:", "[::]:")):
            raise ValueError("the key 'dask_listen' must name an address that workers can dial")
        if self.dask_scheduler and not self.dask_credentials:
            raise ValueError(
                "the key 'dask_credentials' is missing: name the folder that "
                "`sector cert issue dask NAME FOLDER` makes"
            )
        tls_files = [self.dask_tls_ca, self.dask_tls_identity]
        if not all(tls_files) if self.dask_scheduler.startswith("tls://") else any(tls_files):
            raise ValueError(
                "'dask_tls_ca', 'dask_tls_identity' and a 'dask_scheduler' that starts with "
                "tls:// go together: give all or none"
            )
