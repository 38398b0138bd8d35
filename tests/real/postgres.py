"""A PostgreSQL server on loopback, which a test may stop, freeze and start again."""

import contextlib
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

from tests.real.parts import program
from tests.support.waiting import free_port

PASSWORD = "s3cret-" + secrets.token_hex(4)
_SETTINGS = ("listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off")
_ODD_DEFAULTS = ("timezone=Asia/Kathmandu", "datestyle=German")  # nothing may rely on the usual


def programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return Path(debian[-1] if debian else program("initdb", "apt-get install postgresql")).parent


def in_memory():
    """Deleting the thousands of files of a few databases from a disk takes many seconds."""
    folder = Path("/dev/shm")
    return folder if folder.is_dir() and shutil.disk_usage(folder).free > 2e9 else None


class Postgres:
    def __init__(self):
        self._programs = programs()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self._numbers = itertools.count()
        self._process = None
        self.port = free_port()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="tailgate-postgres-", dir=in_memory()))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        options = ("--auth=scram-sha-256", "--pwfile=password", "--username=tailgate", "--no-sync")
        made = self._run("initdb", "-D", "data", "--encoding=UTF8", "--locale=C", *options)
        assert made.wait() == 0, self.log
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def _run(self, name, *arguments):
        with (self._folder / "log").open("a") as log:
            command = [self._programs / name, *arguments]
            return subprocess.Popen(
                command, cwd=self._folder, user=self._user, stdout=log, stderr=log
            )

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def url(self, database, user="tailgate", password=PASSWORD):
        return f"postgresql://{user}{password and f':{password}'}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty one."""
        name = f"test{next(self._numbers)}"
        sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        if self._process is None:
            settings = [f"--{setting}" for setting in (*_SETTINGS, *_ODD_DEFAULTS)]
            self._process = self._run("postgres", "-D", "data", "-p", str(self.port), *settings)
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(psycopg.OperationalError):
                sql(self.url("postgres"), "SELECT")
                return self
            assert self._process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.02)

    def stop(self):
        """As a crash does: with no word to the clients, and recovery at the next start."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(60)
            self._process = None

    @contextlib.contextmanager
    def frozen(self):
        """Its sockets stay open, and nothing answers."""
        server = psutil.Process(self._process.pid)
        server.suspend()
        children = server.children()
        try:
            _signal_all(children, signal.SIGSTOP)
            yield
        finally:
            _signal_all([server, *children], signal.SIGCONT)


def _signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def sql(url, query, values=None):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(query, values)
        return cursor.fetchall() if cursor.description else None
