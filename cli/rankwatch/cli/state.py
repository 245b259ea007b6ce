"""The state folder: the default database, secrets, and the address of the server that has them."""

import base64
import fcntl
import json
import os
import secrets
import tempfile
from pathlib import Path
from typing import IO

DEFAULT_PORT = 7430


def _path() -> Path:
    return Path(
        os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rankwatch"
    )


def folder() -> Path:
    path = _path()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def database_url() -> str:
    return f"sqlite:///{folder() / 'rankwatch.db'}"


def _write(name: str, text: str, replace: bool) -> None:
    """Whole or not at all, and readable by its owner alone."""
    with tempfile.NamedTemporaryFile("w", dir=folder(), delete=not replace) as draft:
        draft.write(text)
        draft.flush()
        (os.replace if replace else os.link)(draft.name, folder() / name)


def secret(name: str, prefix: str) -> str:
    """The secret in a file of this name, which the first call makes."""
    path = folder() / name
    if not path.exists():
        random = secrets.token_bytes(33)
        encode = base64.b64encode if prefix == "whsec_" else base64.urlsafe_b64encode
        try:
            _write(name, f"{prefix}{encode(random).decode()}\n", replace=False)
        except FileExistsError:
            return secret(name, prefix)
    value = path.read_text("utf-8-sig").strip()
    if not value:
        raise OSError(f"{path} is empty; delete it, and a new one is made")
    return value


def lock(path: Path) -> IO[str] | None:
    """Lock a file for as long as the result is open. None if another process has it."""
    file = open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115 - kept open
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def announce(url: str, token: str) -> IO[str]:
    """Tell this user's other commands where the server is, for as long as the result is open."""
    _write(
        "server.json",
        json.dumps({"url": url, "token": token, "host": os.uname().nodename}),
        replace=True,
    )
    file = (folder() / "server.json").open("r+")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def running_server() -> dict[str, str] | None:
    """A file that nobody holds is stale, and its port may now be a stranger's."""
    try:
        with (_path() / "server.json").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return dict(json.load(file))
    except OSError:
        pass
    return None


def server_at(url: str | None, token: str) -> tuple[str, str] | None:
    """A server's URL and token. The stored token goes only to the server that it belongs to."""
    local = None if url and token else running_server()
    is_here = local is not None and local["host"] == os.uname().nodename
    if local and is_here and (not url or url.replace("//localhost", "//127.0.0.1") == local["url"]):
        return local["url"], local["token"]
    return (url, token) if url else None
