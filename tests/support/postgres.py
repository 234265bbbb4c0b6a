"""A real PostgreSQL server for tests, reached by a Unix socket in a private folder."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.support.waiting import wait_for


class PostgresServer:
    """With a `primary`, it is that server's standby. The role in `url` is no superuser."""

    def __init__(self, primary=None, name="standby", backup_options=()):
        self._primary = primary
        self._name = name
        self._backup_options = backup_options

    def __enter__(self):
        installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
        newest = max(installed, key=lambda path: float(path.parts[-3]), default=None)
        assert newest, "PostgreSQL is not installed: run `contrib/run test`"
        self._programs = newest.parent
        self._home = Path(tempfile.mkdtemp(prefix="sector-pg-"))
        self.host = str(self._home)
        self.url = f"postgresql://sector@/postgres?host={self.host}"
        self._as_user = {"cwd": self._home}
        if os.geteuid() == 0:  # the server refuses to run as root
            user = pwd.getpwnam("nobody")
            os.chown(self._home, user.pw_uid, user.pw_gid)
            self._as_user |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        if self._primary:
            source = f"host={self._primary.host} user=admin application_name={self._name}"
            self._run("pg_basebackup", "-NR", "-cfast", "-d", source, *self._backup_options)
        else:
            self._run("initdb", "--no-sync", "--no-locale", "--auth=trust", "-Uadmin", "-EUTF8")
        self.start()
        if not self._primary:
            self.admin("CREATE ROLE sector LOGIN; ALTER DATABASE postgres OWNER TO sector")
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

    @contextlib.contextmanager
    def frozen(self, backend=None):
        """The whole server, or one of its processes."""
        server = psutil.Process(self._process.pid)
        processes = [psutil.Process(backend)] if backend else [server, *server.children()]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def admin(self, sql):
        with psycopg.connect(self.url, user="admin", autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def set(self, name, value):
        self.admin(f"ALTER SYSTEM SET {name} = '{value}'")
        self.admin("SELECT pg_reload_conf()")
        wait_for(lambda: self.admin(f"SHOW {name}") == [(value,)], name)

    def new_database(self):
        """The server's one database, emptied, which is much quicker than making another."""
        self.admin("DROP SCHEMA public CASCADE; CREATE SCHEMA public AUTHORIZATION sector")
        return self.url

    def _run(self, program, *options):
        command = [self._programs / program, "-D", "data", *options]
        subprocess.run(command, check=True, capture_output=True, **self._as_user)

    def _answers(self):
        assert self._process.poll() is None, (self._home / "log").read_text()
        try:
            psycopg.connect(self.url, user="admin").close()
        except psycopg.OperationalError:
            return False
        return True


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
