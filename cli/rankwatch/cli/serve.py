"""rankwatch serve"""

import contextlib
import ipaddress
import os
import signal
import socket
import ssl
import sys
import time
from pathlib import Path

import click

from rankwatch.cli import options, state
from rankwatch.wire.passes import login_link

FIRST_LINK_SECONDS = 600
# The server of a `run` that has just ended takes a moment to leave.
LEAVING_SECONDS = 4.0
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@options.option(
    "--host", default="127.0.0.1", help="The address to listen on. 0.0.0.0 lets other nodes in."
)
@options.option("--port", type=click.IntRange(0, 65535), default=state.DEFAULT_PORT, metavar="PORT")
@options.database
@options.option(
    "--webhook",
    "webhooks",
    multiple=True,
    metavar="URL",
    help="Send alerts here; may be repeated. Slack, Discord, Teams and PagerDuty are recognised.",
)
@options.option(
    "--public-url",
    type=options.url,
    metavar="URL",
    help="Where people reach the server, if that is through a proxy.",
)
@options.option(
    "--peer-url",
    type=options.url,
    metavar="URL",
    help="Where other replicas reach this one. By default, its host and port.",
)
@options.option("--tls-cert", type=_FILE, help="Serve HTTPS with this certificate chain.")
@options.option("--tls-key", type=_FILE, help="Its private key.")
@options.option(
    "--keep-days",
    type=click.IntRange(1, 36500),
    default=14,
    metavar="DAYS",
    help="How long history is kept. Incidents are kept for a year.",
)
@click.option("--for-run", is_flag=True, hidden=True)
def command(
    host: str,
    port: int,
    db: str | None,
    webhooks: tuple[str, ...],
    public_url: str | None,
    peer_url: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    keep_days: int,
    for_run: bool,
) -> None:
    """Start the server: dashboard, API and alerts.

    RANKWATCH_TOKEN is the admin token. Without it, the first start makes one in the state folder.
    RANKWATCH_WEBHOOK_SECRET, which signs webhooks, is made in the same way.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # `run` starts us with all of them blocked.
    with contextlib.ExitStack() as held:
        try:
            database = db or state.database_url()
            if not _lock_database(database, held, 0 if for_run or db else LEAVING_SECONDS):
                if for_run:
                    return
                local = state.running_server() if not db else None
                where = f", at {_link(local['url'], local['token'])}" if local else ""
                raise click.ClickException(f"another server already has this database{where}")
            # These take a second to import, which a server that gives way need not spend.
            from rankwatch.server.alerts.endpoints import parse_endpoint
            from rankwatch.server.alerts.sending import signing_key
            from rankwatch.server.config import Config
            from rankwatch.server.serving import serve
            from rankwatch.server.storage.database import DatabaseError, open_engine

            given = options.token_from_environment()
            is_first_start = not given and not (state.folder() / "token").exists()
            token = given or state.secret("token", "rw_")
            try:
                endpoints = tuple({e.id: e for e in map(parse_endpoint, webhooks)}.values())
                unkeyed = any(e.format == "standard" and not e.key for e in endpoints)
                secret = os.environ.get("RANKWATCH_WEBHOOK_SECRET", "").strip()
                secret = secret or (state.secret("webhook-secret", "whsec_") if unkeyed else "")
                for endpoint in endpoints:
                    if endpoint.format == "standard":
                        signing_key(endpoint.key or secret)
            except ValueError as error:
                raise click.ClickException(f"bad --webhook: {error}") from None
            tls = _check_tls(tls_cert, tls_key)
            try:
                engine = open_engine(database)
            except DatabaseError as error:
                raise click.ClickException(str(error)) from None
            listener = held.enter_context(_listen(host, port, or_any=for_run))
        except OSError as error:
            raise click.ClickException(str(error)) from None
        own_url, local_url = _urls(listener, host, "https" if tls else "http")
        config = Config(
            token, public_url or own_url, peer_url or own_url, endpoints, secret, keep_days, for_run
        )

        def ready() -> None:
            if not db:
                held.enter_context(state.announce(local_url, token))
            if for_run:
                return
            if given:
                click.echo(
                    f"rankwatch: dashboard: {config.public_url}/ (log in with RANKWATCH_TOKEN)"
                )
            else:
                click.echo(
                    f"rankwatch: dashboard: {_link(config.public_url, token, is_first_start)}"
                )
                click.echo(f"rankwatch: the admin token is in {state.folder() / 'token'}")
            sys.stdout.flush()

        serve(config, engine, listener, tls, ready)


def _link(url: str, token: str, is_first_start: bool = False) -> str:
    """What is not a terminal may be a log, which must not let its readers in."""
    if sys.stdout.isatty() and sys.stderr.isatty():
        return login_link(url, token)
    return login_link(url, token, seconds=FIRST_LINK_SECONDS) if is_first_start else f"{url}/"


def _lock_database(url: str, held: contextlib.ExitStack, patience_seconds: float) -> bool:
    """A SQLite file has one server. Two would each think the other's jobs abandoned."""
    path = url.removeprefix("sqlite:///").partition("?")[0]
    if not url.startswith("sqlite:///") or path in ("", ":memory:"):
        return True
    try:
        deadline = time.monotonic() + patience_seconds
        while (lock := state.lock(Path(f"{path}.lock"))) is None and time.monotonic() < deadline:
            time.sleep(0.1)
    except OSError as error:
        raise click.ClickException(f"cannot open {url}: {error.strerror}") from None
    return lock is not None and bool(held.enter_context(lock))


def _check_tls(certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if certificate is None:
        if key:
            raise click.ClickException("--tls-key needs --tls-cert")
        return None
    try:
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(certificate, key)
    except ssl.SSLError:
        raise click.ClickException(
            "--tls-cert and --tls-key must be a PEM certificate and its key"
        ) from None
    return certificate, key or certificate


def _listen(host: str, port: int, or_any: bool) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, TypeError) as error:
        if or_any and port:
            return _listen(host, 0, or_any=False)
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise click.ClickException(f"cannot listen on {host}:{port}: {reason}") from None


def _urls(listener: socket.socket, host: str, scheme: str) -> tuple[str, str]:
    """The server's address as others see it, and as this machine does."""
    address, port = listener.getsockname()[:2]
    public = local = host
    if ipaddress.ip_address(address).is_unspecified:
        public = socket.getfqdn()
        local = public if scheme == "https" else "::1" if ":" in host else "127.0.0.1"
    public, local = (f"[{name}]" if ":" in name else name for name in (public, local))
    return f"{scheme}://{public}:{port}", f"{scheme}://{local}:{port}"
