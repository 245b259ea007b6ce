"""The probe's connection to its agent: lines of JSON on a Unix socket that never blocks."""

from __future__ import annotations

import json
import os
import select
import socket
import struct
import threading
from typing import Any

SOCKET_NAME = "agent.sock"
MAX_UNSENT_BYTES = 8 << 20
ASK_THREADS, ASK_OPS, ASK_HISTORY, ASK_RESCUE = b"t", b"o", b"h", b"r"


def address(folder_fd: int) -> str:
    """A socket's path is limited to 108 bytes, and a cluster's TMPDIR is often longer."""
    return f"/proc/self/fd/{folder_fd}/{SOCKET_NAME}"


def peer_pid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[0])


class Line:
    def __init__(self, folder: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.setblocking(False)
        self.unsent = b""
        self.lock = threading.Lock()
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)
        folder_fd = os.open(folder, os.O_PATH)
        try:
            self.socket.connect(address(folder_fd))
        except OSError:
            self.socket.close()
            raise
        finally:
            os.close(folder_fd)

    def send(self, kind: str, **fields: Any) -> None:
        # File names and messages may hold lone surrogates, which are not JSON.
        text = json.dumps({"type": kind, **fields}, ensure_ascii=False) + "\n"
        if not self.lock.acquire(timeout=0.1):  # A signal handler may exit during a send.
            return
        try:
            if len(self.unsent) < MAX_UNSENT_BYTES:
                self.unsent += text.encode(errors="replace")
            self.unsent = self.unsent[self.socket.send(self.unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        finally:
            self.lock.release()

    def requests(self, timeout: float) -> bytes:
        """Wait for what the agent asks for, a letter each. It raises after a hang-up."""
        if not self.poller.poll(1000 * timeout):
            return b""
        asked = self.socket.recv(64)
        if not asked:
            raise ConnectionError
        return asked

    def stop_listening(self) -> None:
        self.socket.shutdown(socket.SHUT_RD)
