"""Finds the server that a command should talk to, and starts a local one for `run`."""

import os
import subprocess
import sys
import time

import click

from rankwatch.agent.uplink import Server, UnreachableError
from rankwatch.cli import options, state

START_SECONDS = 30.0
_SERVE_ONLY = (
    "RANKWATCH_HOST",
    "RANKWATCH_PORT",
    "RANKWATCH_DB",
    "RANKWATCH_PUBLIC_URL",
    "RANKWATCH_TLS_CERT",
    "RANKWATCH_TLS_KEY",
)


def given(url: str) -> Server:
    try:
        return Server(*(state.server_at(url, options.token_from_environment()) or (url, "")))
    except click.ClickException as error:
        raise UnreachableError(error.message) from None


def running() -> Server | None:
    local = state.running_server()
    if local and local["host"] != os.uname().nodename:
        raise UnreachableError(
            f"your server runs on {local['host']}; a job on several nodes needs --server"
        )
    return Server(local["url"], local["token"]) if local else None


def running_or_started() -> Server:
    """All of a user's runs on one machine share one server, which leaves with the last of them."""
    deadline = time.monotonic() + START_SECONDS
    started = None
    while time.monotonic() < deadline:
        if server := running():
            return server
        # It gives way, with code 0, to another that is starting or stopping.
        if started is None or started.poll() == 0:
            started = _start()
        elif started.returncode is not None:
            last_words = (state.folder() / "server.log").read_text(errors="replace").strip()
            raise UnreachableError(last_words.rpartition("\n")[2].removeprefix("rankwatch: "))
        time.sleep(0.05)
    raise UnreachableError(f"the local one did not start in {START_SECONDS:.0f} s")


def _start() -> subprocess.Popen[bytes]:
    environment = {name: value for name, value in os.environ.items() if name not in _SERVE_ONLY}
    with open(
        state.folder() / "server.log", "w", opener=lambda name, flags: os.open(name, flags, 0o600)
    ) as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "rankwatch.cli", "serve", "--for-run"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
