"""Opens the database, brings it up to date, and runs work on it off the event loop."""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection, Engine, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
Write = tuple[Callable[[Connection], object], Future[None]]

MAX_BATCH = 200
MAX_BACKLOG = 2000
_MIGRATION_LOCK = 0x72616E6B
log = logging.getLogger(__name__)


class DatabaseError(Exception):
    pass


def reason_of(error: Exception) -> str:
    """The driver's own words. SQLAlchemy's add the statement and its values."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


def open_engine(address: str) -> Engine:
    try:
        url = make_url(address.replace("postgres://", "postgresql://", 1))
    except (ArgumentError, ValueError):
        raise DatabaseError(
            "--db is not a URL such as sqlite:///FILE or postgresql://USER@HOST/NAME"
        ) from None
    try:
        if url.get_backend_name() == "postgresql":
            url = url.set(drivername="postgresql+psycopg")
            engine = create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 5})
        elif url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            os.close(os.open(str(url.database), os.O_CREAT | os.O_RDWR, 0o600))
            engine = create_engine(url, connect_args={"timeout": 2})
            event.listen(engine, "connect", _tune_sqlite)
        else:
            raise DatabaseError("--db must be sqlite:///FILE or postgresql://USER@HOST/NAME")
        with engine.begin() as connection:
            migrate(connection)
    except ImportError:
        raise DatabaseError(
            "PostgreSQL needs the `postgres` extra: pip install '.[postgres]'"
        ) from None
    except CommandError as error:
        raise DatabaseError(f"the database comes from a newer rankwatch: {error}") from None
    except (OSError, DBAPIError, ArgumentError) as error:
        shown = url.set(query={}).render_as_string()
        raise DatabaseError(
            f"cannot open {shown}: {getattr(error, 'strerror', None) or reason_of(error)}"
        ) from None
    return engine


def _tune_sqlite(connection: Any, _: object) -> None:
    for pragma in "journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON":
        connection.execute(f"PRAGMA {pragma}")


def migrate(connection: Connection) -> None:
    """In one transaction, and one replica at a time."""
    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _MIGRATION_LOCK})
    else:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "rankwatch.migrations:.")
    command.upgrade(config, "head")


class Database:
    """Writes go through one thread, in order. While the database is away, they wait for it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.trouble = ""
        self.dropped_writes = 0
        self._writes: queue.Queue[Write | None] = queue.Queue()
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    async def run(
        self,
        work: Callable[Concatenate[Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run a transaction of its own now, and fail if the database does."""

        def transact() -> Result:
            with self.engine.begin() as connection:
                return work(connection, *args, **kwargs)

        return await asyncio.to_thread(transact)

    def write(
        self,
        work: Callable[Concatenate[Connection, Arguments], object],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # Whoever stops waiting must not cancel the write.
        self._writes.put((lambda connection: work(connection, *args, **kwargs), done))
        return done

    def has_room(self) -> bool:
        """Asked before a write that the next one of its kind makes up for."""
        room = self._writes.qsize() < MAX_BACKLOG
        self.dropped_writes += not room
        return room

    def close(self, seconds: float) -> None:
        self._writes.put(None)
        self._thread.join(seconds)
        self.engine.dispose()

    def _write_all(self) -> None:
        while (first := self._writes.get()) is not None:
            batch = [first]
            while len(batch) < MAX_BATCH and not self._writes.empty():
                if (write := self._writes.get()) is None:
                    return self._commit(batch)
                batch.append(write)
            self._commit(batch)
        return None

    def _commit(self, batch: list[Write]) -> None:
        while True:
            try:
                with self.engine.begin() as connection:
                    for work, _ in batch:
                        work(connection)
                break
            except (OperationalError, InterfaceError) as error:
                if not self.trouble:
                    log.error("cannot write to the database, and will retry: %s", reason_of(error))
                self.trouble = reason_of(error)
                time.sleep(0.5)
            except Exception as error:  # One bad record must not take its batch with it.
                if len(batch) > 1:
                    for write in batch:
                        self._commit([write])
                    return
                log.error("a record could not be stored: %s", reason_of(error))
                self.dropped_writes += 1
                break
        self.trouble = ""
        for _, done in batch:
            done.set_result(None)
