import contextlib
import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
from hypothesis import settings
from rig import Receiver, Rig, Server, free_port

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=200, database=None)
settings.register_profile("long", deadline=None, max_examples=20_000, database=None)
settings.load_profile(os.environ.get("TEST_PROFILE", "quick"))
# A shell starts a background command with SIGINT ignored, and the jobs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(Rig(tmp_path)) as rig:
        yield rig


@pytest.fixture
def receiver():
    with contextlib.closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Shared by the tests that leave it as it is. Each gives its job a name of its own."""
    with (
        contextlib.closing(Rig(tmp_path_factory.mktemp("server"))) as rig,
        contextlib.closing(Receiver()) as receiver,
    ):
        yield Server(rig, receiver=receiver)
        assert "Traceback" not in rig.output(), rig.output()[-4000:]


@pytest.fixture
def name():
    return f"job-{secrets.token_hex(4)}"


def require(found, what):
    """CI installs everything, so there a missing program is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


class Postgres:
    def __init__(self, folder):
        programs = require(sorted(glob.glob("/usr/lib/postgresql/*/bin")), "PostgreSQL")
        self._programs, self._folder, self.port = Path(programs[-1]), folder, free_port()
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-sync")
        self.start()

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        options = (
            f"-p {self.port} -k {self._folder} -h 127.0.0.1 -c fsync=off -c timezone=Asia/Tokyo"
        )
        self._run("pg_ctl", "start", "-w", "-o", options, "-l", f"{self._folder}/log")

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-m", "immediate")

    def new_database(self):
        name, address = (
            f"test_{secrets.token_hex(4)}",
            f"postgresql://postgres@127.0.0.1:{self.port}",
        )
        with psycopg.connect(address, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{address}/{name}"


@pytest.fixture(scope="session")
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        cluster = Postgres(folder)
        yield cluster
        cluster.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/db"
    return request.getfixturevalue("postgres").new_database()
