"""The security server's config file."""

from pathlib import Path

from sectorfs.base.config import Config


class SecurityConfig(Config, frozen=True):
    """The keys of security.toml."""

    listen: str
    data: Path
    credentials: Path
    masters: list[str]  # HOST:PORT, as told to those who join or log in
