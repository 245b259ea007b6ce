"""Runs the app under uvicorn."""

import ctypes
import gc
import logging
import resource
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import uvicorn
from sqlalchemy import Engine

from rankwatch.server import ingest
from rankwatch.server.app import create_app
from rankwatch.server.config import Config
from rankwatch.wire.messages import MAX_MESSAGE_BYTES

M_ARENA_MAX = -8


def serve(
    config: Config,
    engine: Engine,
    listener: socket.socket,
    tls: tuple[Path, Path] | None,
    ready: Callable[[], None],
) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each agent takes one.
    # Under the GIL, a heap for each thread only strands what a large job's work has freed.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_ARENA_MAX, 1)
    app = create_app(config, engine)
    settings = uvicorn.Config(
        ingest.beside(app),
        interface="asgi3",
        log_config=None,
        access_log=False,  # A login link is in its URL.
        server_header=False,
        backlog=4096,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # A suspended node answers no ping, and heartbeats tell enough.
        timeout_graceful_shutdown=2,
        ssl_certfile=tls[0] if tls else None,
        ssl_keyfile=tls[1] if tls else None,
    )
    settings.load()
    server = uvicorn.Server(settings)
    if config.leave_when_idle:
        app.state.monitor.on_idle = lambda: setattr(server, "should_exit", True)
    # A collection stops the loop. What is alive now stays alive, and one diagnosis of a large job
    # makes, and then frees, some 70,000 objects.
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)
    sys.setswitchinterval(0.0005)  # A large job is diagnosed in a thread, which must yield often.
    ready()
    server.run([listener])
