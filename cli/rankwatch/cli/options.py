"""Options that several commands have."""

import math
import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import click

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
MAX_NAME_CHARS = 200


def option(flag: str, *names: str, **settings: Any) -> Callable[[Decorated], Decorated]:
    """An option that is also a RANKWATCH_* variable."""
    variable = flag[2:].partition("/")[0].upper().replace("-", "_")
    return click.option(flag, *names, envvar=f"RANKWATCH_{variable}", **settings)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1e7:
        raise ValueError(f"{text!r} is not a positive number of seconds")
    return value


def name(text: str) -> str:
    if not 0 < len(text) <= MAX_NAME_CHARS or not text.isprintable():
        raise ValueError(f"a name has 1 to {MAX_NAME_CHARS} printable characters")
    return text


def url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give a URL such as http://HOST:7430")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("give only the server's address; the token goes in RANKWATCH_TOKEN")
    return text.strip().rstrip("/")


def token_from_environment() -> str:
    token = os.environ.get("RANKWATCH_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise click.ClickException("RANKWATCH_TOKEN must be printable ASCII")
    return token


server = option(
    "--server", type=url, metavar="URL", help="The server. By default, the one on this machine."
)
as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")
node = option("--node", type=name, metavar="NAME", help="This node's name. By default, the host's.")
stall_after = option(
    "--stall-after",
    type=seconds,
    default="30",
    metavar="S",
    help="Alert when a rank holds the job up, idle, for this long.",
)
busy_after = option(
    "--busy-after",
    type=seconds,
    metavar="S",
    help="The same for a rank that works. By default, half the op's timeout.",
)
database = option(
    "--db",
    metavar="URL",
    help="sqlite:///FILE or postgresql://USER@HOST/NAME. By default, SQLite in the state folder.",
)
watch = option("--watch", is_flag=True, help="Show it again every two seconds.")
