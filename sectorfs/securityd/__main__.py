"""`python -m sectorfs.securityd CONFIG`"""

from sectorfs.base.service import run_service
from sectorfs.securityd.config import SecurityConfig
from sectorfs.securityd.server import run_server

run_service(SecurityConfig, run_server)
