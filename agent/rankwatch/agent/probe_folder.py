"""A private folder with a copy of the probe, and the socket on which probes find the agent."""

import os
import shutil
import socket
import tempfile
from importlib import resources
from pathlib import Path

from rankwatch.probe.line import address


class ProbeFolder:
    """Only this goes on the job's PYTHONPATH: our site-packages would shadow the trainer's."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="rankwatch-"))
        try:
            package = self.path / "_rankwatch_probe"
            package.mkdir()
            for source in resources.files("rankwatch.probe").iterdir():
                if source.name.endswith(".py"):
                    folder = self.path if source.name == "sitecustomize.py" else package
                    (folder / source.name).write_bytes(source.read_bytes())
            self.listener = socket.socket(socket.AF_UNIX)
            folder_fd = os.open(self.path, os.O_PATH)
            self.listener.bind(address(folder_fd))
            os.close(folder_fd)
            self.listener.listen(1024)
        except OSError:
            self.remove()
            raise

    def add_to(self, environment: dict[bytes, bytes]) -> None:
        paths = [bytes(self.path), environment.get(b"PYTHONPATH")]
        environment[b"PYTHONPATH"] = b":".join(path for path in paths if path)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
