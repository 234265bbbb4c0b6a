"""A real PostgreSQL server for tests, reached by a Unix socket in a private folder."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.waiting import wait_for


class PostgresServer:
    def __enter__(self):
        installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
        newest = max(installed, key=lambda path: float(path.parts[-3]), default=None)
        assert newest, "PostgreSQL is not installed: run `contrib/run test`"
        self._programs = newest.parent
        self._home = Path(tempfile.mkdtemp(prefix="sector-pg-"))
        self._url = f"postgresql://sector@/postgres?host={self._home}"
        self._as_user = {"cwd": self._home}
        if os.geteuid() == 0:  # the server refuses to run as root
            user = pwd.getpwnam("nobody")
            os.chown(self._home, user.pw_uid, user.pw_gid)
            self._as_user |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        options = ["--no-sync", "--no-locale", "--auth=trust", "--username=sector", "-EUTF8"]
        initdb = [self._programs / "initdb", *options, "data"]
        subprocess.run(initdb, check=True, capture_output=True, **self._as_user)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._home)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-k", self._home, "-h", ""]
        tied_to_us = ["setpriv", "--pdeathsig", "QUIT"]
        with (self._home / "log").open("a") as log:
            self._process = subprocess.Popen(tied_to_us + command, stderr=log, **self._as_user)
        wait_for(self._answers, "PostgreSQL")

    def stop(self):
        """As a crash does: with no checkpoint."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self):
        """The server's one database, emptied, which is much quicker than making another."""
        with psycopg.connect(self._url) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return self._url

    def _answers(self):
        assert self._process.poll() is None, (self._home / "log").read_text()
        try:
            psycopg.connect(self._url).close()
        except psycopg.OperationalError:
            return False
        return True
