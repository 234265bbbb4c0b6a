from sectorfs.master.config import MasterConfig
from sectorfs.master.server import run_master
from sectorfs.service import run_service

run_service(MasterConfig, run_master)
