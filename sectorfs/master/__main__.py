import sys
from pathlib import Path

from sectorfs.base.service import run_service
from sectorfs.master.config import MasterConfig
from sectorfs.master.server import run_master

run_service(MasterConfig, lambda config: run_master(config, Path(sys.argv[1]).absolute()))
