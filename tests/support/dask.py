"""A cluster of two slaves, and a real Dask scheduler with a worker beside each."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from sectorfs.securityd.ca import reissue_credentials
from sectorfs.wire.identity import Role
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for


class Dask:
    def __init__(self, folder):
        self.folder = folder
        self._started = {}
        self.pem = folder / "dask.pem"  # its own CA, and every member's key
        key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=dask")
        dates = datetime(2020, 1, 1), datetime(2100, 1, 1)
        certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(
            key, None
        )
        secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        self.pem.write_bytes(secret + certificate.public_bytes(Encoding.PEM))

    def start(self, name, module, *options):
        environment = {**os.environ, "DASK_TEMPORARY_DIRECTORY": str(self.folder)}
        environment["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
        command = [sys.executable, "-m", f"distributed.cli.{module}", "--no-dashboard"]
        command += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
        command += ["--protocol", "tls", "--tls-ca-file", self.pem, "--tls-cert", self.pem]
        command += ["--scheduler-file", self.folder / "scheduler.json", *options]
        with (self.folder / f"{name}.log").open("a") as log:
            self._started[name] = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def start_worker(self, name):
        self.start(name, "dask_worker", "--no-nanny", "--nthreads", "1", "--name", name)

    def address(self):
        def written():
            with contextlib.suppress(OSError, ValueError):
                return json.loads((self.folder / "scheduler.json").read_text())["address"]

        return wait_for(written, "Dask's scheduler")

    def processes(self):
        for name, started in self._started.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in psutil.Process(started.pid).children(recursive=True):
                    yield name, process

    def kill(self, name):
        process = self._started.pop(name)
        process.kill()
        process.wait()

    def stop(self):
        for _, process in list(self.processes()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for name in list(self._started):
            self.kill(name)


class ClusterWithDask(Cluster):
    def __init__(self, dask):
        super().__init__(slaves=2)
        self.dask = dask

    def settings_of(self, service):
        if service != "sphered":
            return super().settings_of(service)
        return super().settings_of(service) | {
            "dask_scheduler": self.dask.address(),
            "dask_tls_ca": str(self.dask.pem),
            "dask_tls_identity": str(self.dask.pem),
            "dask_users": [os.getuid()],
            "dask_credentials": str(self.credentials("dask")),
        }

    def up(self):
        reissue_credentials(self.folder / "security", Role.DASK, "dask", self.credentials("dask"))
        super().up()


@contextlib.contextmanager
def cluster_with_dask():
    with tempfile.TemporaryDirectory(prefix="dask-", ignore_cleanup_errors=True) as folder:
        dask = Dask(Path(folder))
        try:
            dask.start("scheduler", "dask_scheduler", "--port", "0")
            for name in ("slave-1", "slave-2"):
                dask.start_worker(name)
            with ClusterWithDask(dask) as cluster:
                log = dask.folder / "scheduler.log"
                wait_for(lambda: log.read_text().count("Register worker") == 2, "Dask's workers")
                yield cluster
        finally:
            dask.stop()
            for log in dask.folder.glob("*.log"):
                print(f"--- {log.name}\n{log.read_text()[-2000:]}", file=sys.stderr)
