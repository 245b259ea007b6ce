"""The agent's connection to the server, kept up by a thread of its own."""

import contextlib
import logging
import queue
import random
import threading
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.frames import CloseCode
from websockets.sync.client import ClientConnection, connect

from rankwatch.wire import messages
from rankwatch.wire.messages import Downward, Hello, Report, Welcome, WireError

CONNECT_SECONDS = 5.0
RETRY_SECONDS = (0.2, 0.5, 1.0, 2.0)
MAX_QUEUED_REPORTS = 16
# The library would log to stderr, which is the job's.
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)


class Server(NamedTuple):
    url: str
    token: str


class UnreachableError(Exception):
    pass


class Uplink:
    """No call blocks. `session` changes with each connection, whose first report must be whole."""

    def __init__(
        self,
        locate: Callable[[], Server],
        hello: Hello,
        wake: Callable[[], None],
        warn: Callable[[str], None],
        welcomed: Callable[[Server, str], None],
    ) -> None:
        self.session: queue.Queue[bytes | None] | None = None
        self.inbox: queue.SimpleQueue[Downward] = queue.SimpleQueue()
        self.failures = 0
        self.finished = threading.Event()
        self._locate, self.hello, self._wake = locate, hello, wake
        self._warn, self._welcomed = warn, welcomed
        self._warned = self._leaving = False
        self._retry = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def send(self, session: queue.Queue[bytes | None], report: Report) -> None:
        self._leaving = report.exit is not None
        if session.qsize() < MAX_QUEUED_REPORTS:
            session.put(messages.encode(report))
        elif session is self.session:  # Reports build on each other, so start afresh.
            self.session = None
            session.put(None)

    def close(self) -> None:
        self.finished.set()
        if session := self.session:
            session.put(None)

    def retry_now(self) -> None:
        self._retry.set()

    def give_up(self) -> None:
        self._complain("the server does not answer")

    def _complain(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(
                f"{reason}. The job is not affected, and is watched once the server answers."
            )

    def _run(self) -> None:
        in_a_row = 0
        while not self.finished.is_set():
            where = "cannot reach the server"
            try:
                server = self._locate()
                where = f"cannot report to {server.url}"
                self._converse(server)
                in_a_row = 0
            except InvalidStatus as error:
                status = error.response.status_code
                self._complain(f"{where}: it answers HTTP {status}")
            except ConnectionClosed as error:
                self._complain(f"{where}: {(error.rcvd and error.rcvd.reason) or 'it hung up'}")
            except (OSError, ValueError, WebSocketException, WireError, UnreachableError) as error:
                self._complain(f"{where}: {getattr(error, 'strerror', None) or error}")
            self.session = None
            self.failures += 1
            self._wake()
            pause = RETRY_SECONDS[min(in_a_row, len(RETRY_SECONDS) - 1)]
            in_a_row += 1
            self._retry.wait(pause * random.uniform(0.5, 1.5))
            self._retry.clear()

    def _converse(self, server: Server) -> None:
        address, headers = messages.address(*server)
        with connect(
            address,
            additional_headers=headers,
            proxy=None,  # A node's proxy variables are for the internet, and would see the token.
            compression=None,
            open_timeout=CONNECT_SECONDS,
            close_timeout=1,
            logger=_SILENT,
        ) as connection:
            with contextlib.suppress(ConnectionClosed):  # The read below gives the reason.
                connection.send(messages.encode(self.hello))
            welcome = messages.DOWNWARD.decode(connection.recv(CONNECT_SECONDS, decode=False))
            if not isinstance(welcome, Welcome):
                raise WireError("it is not a rankwatch server")
            if welcome.job_id != self.hello.job_id:
                self.hello = replace(self.hello, job_id=welcome.job_id)
                self._welcomed(server, welcome.job_id)
            session: queue.Queue[bytes | None] = queue.Queue()
            threading.Thread(target=self._listen, args=(connection, session), daemon=True).start()
            self.session, self._leaving = session, False
            self._wake()
            with contextlib.suppress(ConnectionClosed):
                while (data := session.get()) is not None:
                    connection.send(data)
            if connection.close_code == CloseCode.POLICY_VIOLATION:
                raise WireError(connection.close_reason)

    def _listen(self, connection: ClientConnection, session: queue.Queue[bytes | None]) -> None:
        with contextlib.suppress(ConnectionClosed, WireError):
            while True:
                self.inbox.put(messages.DOWNWARD.decode(connection.recv(decode=False)))
                self._wake()
        # The server closes normally once it has stored the last report.
        if self._leaving and connection.close_code == CloseCode.NORMAL_CLOSURE:
            self.finished.set()
        session.put(None)
        self._wake()
