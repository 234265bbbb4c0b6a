"""Ubuntu's AppArmor denies user namespaces to programs without a profile, and so every sandbox."""

import shlex
import sysconfig
from pathlib import Path

RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
PROFILE = Path("/etc/apparmor.d/sector-bwrap")
BWRAP = Path("/usr/local/libexec/sector-bwrap")  # starts bubblewrap under that profile


def restricts_user_namespaces() -> bool:
    return RESTRICTION.exists() and RESTRICTION.read_text().strip() == "1"


def install_command() -> str:
    return shlex.join(["sudo", f"{sysconfig.get_path('scripts')}/sector", "install", "--apparmor"])
