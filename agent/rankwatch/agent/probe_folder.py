"""A folder with a copy of the probe, and the socket on which probes find the agent."""

import os
import shutil
import socket
import tempfile
from importlib import resources
from pathlib import Path

from rankwatch.probe.line import SOCKET_NAME, address

PREFIX = "rankwatch-run-"


class ProbeFolder:
    """Only this goes on the job's PYTHONPATH: our site-packages would shadow the trainer's."""

    def __init__(self, shared: Path | None = None) -> None:
        """The folder is private, unless it is a service's: all may then read it, and connect."""
        self.path = shared or Path(tempfile.mkdtemp(prefix=PREFIX))
        try:
            if shared:
                _prepare_shared(shared)
            self._copy_probe()
            self.listener = socket.socket(socket.AF_UNIX)
            folder_fd = os.open(self.path, os.O_PATH)
            self.listener.bind(address(folder_fd))
            os.close(folder_fd)
            (self.path / SOCKET_NAME).chmod(0o666 if shared else 0o600)
            self.listener.listen(1024)
        except OSError:
            if not shared:
                self.remove()
            raise

    def _copy_probe(self) -> None:
        package = self.path / "_rankwatch_probe"
        package.mkdir(exist_ok=True)
        package.chmod(0o755)
        for source in resources.files("rankwatch.probe").iterdir():
            if source.name.endswith(".py"):
                copy = (self.path if source.name == "sitecustomize.py" else package) / source.name
                copy.write_bytes(source.read_bytes())
                copy.chmod(0o644)

    def add_to(self, environment: dict[bytes, bytes]) -> None:
        paths = [bytes(self.path), environment.get(b"PYTHONPATH")]
        environment[b"PYTHONPATH"] = b":".join(path for path in paths if path)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _prepare_shared(path: Path) -> None:
    """Jobs run the code in this folder, so nobody else may be able to change or replace it."""
    if not path.exists():
        path.mkdir(parents=True)
        path.chmod(0o755)
    real = path.resolve()
    for folder in real, *real.parents:
        status = folder.stat()
        sticky = folder != real and status.st_mode & 0o1000
        if status.st_uid not in (0, os.geteuid()) or (status.st_mode & 0o022 and not sticky):
            raise PermissionError(f"another user can write to {folder}")
    (path / SOCKET_NAME).unlink(missing_ok=True)
