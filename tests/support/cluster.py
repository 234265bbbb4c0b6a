"""Real clusters for tests and benchmarks: the processes of `sector up`, and ways to harm them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import tomli_w

from sectorfs.base.config import ClientConfig
from sectorfs.cli import processes
from sectorfs.cli.local_cluster import LocalCluster, kind_of
from sectorfs.client.session.client import open_client
from tests.support.waiting import wait_for

PROGRAMS = Path(sys.executable).parent


class Cluster(LocalCluster):
    """Use it in a `with` block, which ends in fsck and fails on a traceback in any log.

    `settings` adds config keys for a service or a kind: {"master": {...}, "spe-2": {...}}, and
    "admin" for client.toml. With `compute=False` there are no SPE hosts and no sphered. With a
    `testbed`, the slaves take its sites in turn, and everything else is at site 1 unless
    `placed` names another: {"mount": 2}.
    """

    def __init__(
        self, *, compute=True, mounted=True, settings=None, testbed=None, placed=None, **shape
    ):
        # Not under pytest's folder, which other uids may not enter.
        self.home = Path(tempfile.mkdtemp(prefix="sector-"))
        self.home.chmod(0o755)
        super().__init__(self.home / "cluster")
        self.mount = self.home / "mount"
        self.jobs = self.mount / ".jobs"
        self.testbed = testbed
        self.check_at_end = True  # a test that wrecks the cluster on purpose clears this
        self.environment = {
            **os.environ,
            "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
            "SECTOR_CONFIG": str(self.client_config),
        }
        self._compute = compute
        self._mounted = mounted
        self._settings = settings or {}
        self._placed = dict(placed or {})
        self._shape = {"sites": len(testbed.sites) if testbed else 1, **shape}
        self._more_mounts = {}
        self._launched = []

    @classmethod
    def apart(cls, testbed, **options):
        """One site, with each slave and its SPE host in a namespace of their own: 2, 3, …"""
        slaves = range(1, len(testbed.sites))
        placed = {f"{kind}-{slave}": slave + 1 for kind in ("slave", "spe") for slave in slaves}
        return cls(testbed=testbed, placed=placed, slaves=len(slaves), sites=1, **options)

    def __enter__(self):
        try:
            self.mount.mkdir()
            self.configure(mount=str(self.mount), **self._shape)
            if self.testbed:
                with (self.folder / "topology").open("a") as topology:
                    for site in self.testbed.sites:
                        print(self.testbed.network(site), f"/site-{site}/clients", file=topology)
            self.up()
        except BaseException:
            self.remove()
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            if failure:
                print(self.log_tails(), file=sys.stderr)
            elif self.check_at_end:
                self.check()
        finally:
            self.remove()

    def check(self):
        for log in (self.folder / "log").iterdir():
            text = log.read_text(errors="replace")
            assert "Traceback" not in text, f"{log.name}:\n{text[text.find('Traceback') :][:6000]}"
        storage = [name for name in self.services() if kind_of(name) in ("master", "slave")]
        if all(map(self.is_running, storage)):
            self.sector("fsck")

    def log_tails(self, characters=1500):
        logs = sorted((self.folder / "log").iterdir())
        return "\n".join(
            f"--- {log.name}\n{log.read_text(errors='replace')[-characters:]}" for log in logs
        )

    def up(self):
        """Starts whatever is not running."""
        self.start(self.services() + (["mount"] if self._mounted else []))

    def services(self):
        unwanted = () if self._compute else ("spe", "sphered")
        return [name for name in super().services() if kind_of(name) not in unwanted]

    def settings_of(self, service):
        added = {**self._settings.get(kind_of(service), {}), **self._settings.get(service, {})}
        return {**super().settings_of(service), **added}

    def site_of(self, service):
        if service in self._placed or kind_of(service) not in ("slave", "spe"):
            return self._placed.get(service, 1)
        return (int(service.partition("-")[2]) - 1) % self.shape.sites + 1

    def host_of(self, service):
        if self.testbed:
            return self.testbed.address(self.site_of(service))
        return super().host_of(service)

    def beside(self, service):
        """A block whose sockets and processes are at the service's site."""
        if self.testbed:
            return self.testbed.inside(self.site_of(service))
        return contextlib.nullcontext()

    def launch(self, service):
        with self.beside(service):
            if service in self._more_mounts:
                arguments = ["sectorfs.cli", "mount", *self._more_mounts[service]]
                files = self.log_file(service), self.pid_file(service)
                launch = processes.Launch(service, arguments, *files)
            else:
                launch = super().launch(service)
        self._launched.append(launch.process)
        return launch

    def add_mount(self, *options, config=None, site=1):
        """Mounts the cluster again. The path's name ("mount-2", …) names the service."""
        name = f"mount-{len(self._more_mounts) + 2}"
        path = self.home / name
        path.mkdir()
        self._placed[name] = site
        self._more_mounts[name] = ["--config", str(config or self.client_config), *options, path]
        self.start([name])
        return path

    def pid(self, service):
        return processes.running_pid(self.pid_file(service))

    def kill(self, *services):
        for service in services:
            os.kill(self.pid(service), signal.SIGKILL)
        wait_for(lambda: not any(map(self.is_running, services)), f"{services} to die")

    def freeze(self, service):
        os.kill(self.pid(service), signal.SIGSTOP)

    def thaw(self, service):
        os.kill(self.pid(service), signal.SIGCONT)

    def processes(self):
        """Every process of the cluster, workers included, with its service's name."""
        children = _children_by_parent()  # psutil would read all of /proc for each service
        for pid_file in (self.folder / "run").glob("*.pid"):
            family = list(filter(None, [processes.running_pid(pid_file)]))
            for pid in family:
                family += children.pop(pid, [])
                with contextlib.suppress(psutil.NoSuchProcess):
                    yield pid_file.stem, psutil.Process(pid)

    def run(self, *command, check=True, seconds=120, **options):
        """Runs a program that can find `sector`, `sphere` and this cluster. Output is text."""
        options = {"env": self.environment, "text": True, "capture_output": True, **options}
        with self.beside("admin"):
            done = subprocess.run([str(word) for word in command], timeout=seconds, **options)
        assert not check or done.returncode == 0, f"{command}:\n{done.stdout}\n{done.stderr}"
        return done

    def shell(self, script, **options):
        return self.run("bash", "-euo", "pipefail", "-c", script, **{"cwd": self.mount, **options})

    def sector(self, *arguments, **options):
        return self.run(PROGRAMS / "sector", *arguments, **options)

    def sphere(self, *arguments, **options):
        return self.run(PROGRAMS / "sphere", *arguments, **options)

    def client(self, **options):
        """`async with cluster.client() as client`, with the admin's credentials."""
        return open_client(ClientConfig.load(self.client_config), **options)

    def submit(self, name, spec):
        """Drops a spec, given as a dict or as TOML, into the mount's spool."""
        text = spec if isinstance(spec, str) else tomli_w.dumps(spec)
        (self.jobs / f"{name}.toml").write_text(text)
        return Job(self.jobs, name)

    def run_job(self, name, spec, seconds=120):
        job = self.submit(name, spec)
        assert job.wait(seconds), job.read("failed")
        return job

    def remove(self):
        for _, process in list(self.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._launched:
            process.kill()
        # A notifier that was killed inside a notice exits only by force.
        unmount = ["umount", "-cfl"] if os.geteuid() == 0 else ["fusermount3", "-uz"]
        for mount in psutil.disk_partitions(all=True):
            if Path(mount.mountpoint).is_relative_to(self.home):
                subprocess.run([*unmount, mount.mountpoint], check=False)
        for process in self._launched:
            process.wait()
        shutil.rmtree(self.home, ignore_errors=True)


def _children_by_parent():
    children = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", 0) as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(pid)
    return children


class Job:
    def __init__(self, spool, name):
        self.spool = spool
        self.name = name

    def path(self, suffix):
        return self.spool / f"{self.name}.{suffix}"

    def read(self, suffix):
        return self.path(suffix).read_text()

    def status(self):
        return json.loads(self.read("status"))

    def wait(self, seconds=120):
        """Whether it ended in `.done`."""
        ends = [self.path("done"), self.path("failed")]
        wait_for(lambda: any(end.exists() for end in ends), f"the job {self.name}", seconds)
        return ends[0].exists()
