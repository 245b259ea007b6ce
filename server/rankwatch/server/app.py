"""Puts the server together."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping
from importlib import metadata

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError
from starlette.exceptions import HTTPException

from rankwatch.server import peers
from rankwatch.server.access import Gate
from rankwatch.server.alerts.courier import Courier
from rankwatch.server.api import incidents, jobs, problems, service
from rankwatch.server.config import Config
from rankwatch.server.monitor import ElsewhereError, Monitor
from rankwatch.server.pages import login, rendering, views
from rankwatch.server.services import Services
from rankwatch.server.storage.database import Database

LAST_ALERTS_SECONDS = 3.0


def create_app(config: Config, engine: Engine) -> FastAPI:
    logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs URLs, and webhooks' are secret.
    database = Database(engine)
    services = Services(config, database, Courier(config, database))
    monitor = Monitor(services)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await monitor.renew()
        await app.state.gate.reload()
        chores = [
            asyncio.create_task(monitor.keep_house()),
            asyncio.create_task(services.keep_time()),
            asyncio.create_task(services.courier.run()),
        ]
        async with httpx.AsyncClient(
            trust_env=False, verify=config.peer_url.startswith("https")
        ) as app.state.peers:
            yield
        monitor.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(services.courier.drain(), LAST_ALERTS_SECONDS)
        for chore in chores:
            chore.cancel()
        await asyncio.to_thread(database.close, LAST_ALERTS_SECONDS)

    app = FastAPI(
        title="rankwatch",
        version=metadata.version("rankwatch"),
        servers=[{"url": config.public_url}],
        lifespan=lifespan,
        docs_url=None,  # Both of these load from the internet.
        redoc_url=None,
        redirect_slashes=False,
        # It would export URLs, and a login link is one.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.config, app.state.monitor = config, monitor
    app.state.gate = Gate(config.token, database)
    for router in jobs.router, incidents.router, service.router:
        app.include_router(router, responses=problems.RESPONSES)
    for router in login.router, views.router:
        app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[("rankwatch.web", "static")]))
    for kind in HTTPException, RequestValidationError, DBAPIError, ElsewhereError, Exception:
        app.add_exception_handler(kind, _handle)
    return app


async def _handle(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    faults = []
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        faults = problems.faults_in(error)
        status, detail = 422, f"{faults[0]['parameter']}: {faults[0]['detail']}"
    elif isinstance(error, ElsewhereError):
        if answer := await peers.forward(request, error.url):
            return answer
        status, detail = 503, "The job's replica does not answer. Another will take over."
    elif isinstance(error, DBAPIError):
        status, detail = 503, "The database does not answer."
    else:
        status, detail = 500, "The server failed; its log says why."
    if request.url.path.startswith(("/api/", "/metrics")):
        return problems.problem(status, detail, headers, faults)
    return rendering.error_page(request, status, detail)
