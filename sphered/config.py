"""sphered's config file."""

from pathlib import Path

from sectorfs.config import Config


class SpheredConfig(Config, frozen=True):
    masters: list[str]
    credentials: Path
    security: str = ""
    mount_points: list[str] = []  # where hosts mount the cluster, so that specs may name them
    max_jobs: int = 64  # running at once; the others stay queued
    max_jobs_per_user: int = 16
