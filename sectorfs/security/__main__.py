"""`python -m sectorfs.security CONFIG`"""

from sectorfs.security.config import SecurityConfig
from sectorfs.security.server import run_server
from sectorfs.service import run_service

run_service(SecurityConfig, run_server)
