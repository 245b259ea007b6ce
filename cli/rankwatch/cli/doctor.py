"""rankwatch doctor"""

import json
import os
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import click

from rankwatch.agent import spy
from rankwatch.agent.probe_folder import ProbeFolder
from rankwatch.agent.supervisor import job_environment
from rankwatch.cli import options, printing
from rankwatch.cli.client import Client
from rankwatch.diagnosis.wording import printable
from rankwatch.server.records import Page
from rankwatch.wire.messages import VERSION

IMPORT_SECONDS = 120
_COLOURS = {"ok": "green", "note": "yellow", "fail": "red"}
_TOKEN_FIX = "On the server, `rankwatch token create --scope agent NAME` makes one."
_PYTHON_FIX = "Give the job's Python with --python."
# Run by the job's Python, which may be old. It then waits, so that py-spy can be tried on it.
_SCRIPT = """
import json, sys
found = {"python": list(sys.version_info[:2])}
try:
    import torch.distributed
    native = torch._C._distributed_c10d
    found.update(torch=str(torch.__version__), nccl=torch.distributed.is_nccl_available())
    found.update(records_nccl=hasattr(native, "_dump_nccl_trace"))
    found.update(records_gloo=hasattr(native, "_dump_fr_trace"))
except Exception as error:
    found["error"] = repr(error)
found["probe"] = "_rankwatch_probe.reporter" in sys.modules
print("\\nrankwatch " + json.dumps(found), flush=True)
sys.stdin.read()
"""


@dataclass
class Check:
    name: str
    result: Literal["ok", "note", "fail"]
    detail: str
    fix: str = ""


@click.command()
@options.server
@options.option("--python", metavar="PATH", help="The job's Python. By default, the first on PATH.")
@options.option("--alert/--no-alert", default=True, help="Send a test alert to every webhook.")
@options.as_json
def command(server: str | None, python: str | None, alert: bool, as_json: bool) -> int:
    """Check this node before a long run: server, token, ptrace, the job's Python and torch, alerts.

    The exit code is 1 if a check fails.
    """
    python = python or shutil.which("python") or shutil.which("python3") or sys.executable
    checks = [*_check_server(server, alert), *_check_python(python)]
    lines = []
    for check in checks:
        lines.append(
            printing.paint(f"{check.result:5}", _COLOURS[check.result])
            + printable(f"{check.name}: {check.detail}")
        )
        lines += [f"     {check.fix}"] if check.fix else []
    printing.show(checks, lines, as_json)
    return printing.FOUND_FAULT * any(check.result == "fail" for check in checks)


def _check_server(url: str | None, alert: bool) -> Iterator[Check]:
    try:
        client = Client(url)
    except click.ClickException:
        yield Check(
            "server",
            "note",
            "none is given, so `run` will start one here",
            "A job on several nodes needs --server.",
        )
        return
    try:
        health = client.call("GET", "/healthz", dict[str, Any])
    except click.ClickException as error:
        yield Check(
            "server",
            "fail",
            error.message,
            "Start it with `rankwatch serve --host 0.0.0.0`, open its port, and check its log.",
        )
        return
    yield Check(
        "server",
        "note" if health["problems"] else "ok",
        " ".join([client.url, *health["problems"]]),
    )
    try:
        identity = client.call("GET", "/api/v1/whoami", dict[str, Any])
    except click.ClickException as error:
        yield Check("token", "fail", error.message, _TOKEN_FIX)
        return
    if identity["scope"] == "read":
        yield Check("token", "fail", "it can only read", _TOKEN_FIX)
        return
    yield Check("token", "ok", f"{identity['name']}, with the scope {identity['scope']}")
    if identity["wire_version"] != VERSION:
        yield Check(
            "version",
            "fail",
            f"the server is rankwatch {identity['version']}",
            "Install the same version on both.",
        )
    if alert:
        yield from _check_alerts(client)


def _check_alerts(client: Client) -> Iterator[Check]:
    try:
        outcomes = client.call("POST", "/api/v1/alerts/test", Page[dict[str, Any]]).items
    except click.ClickException as error:
        yield Check("alert", "note", error.message, "Try again in a few seconds.")
        return
    if not outcomes:
        yield Check(
            "alert", "note", "the server has no webhook", "Give `rankwatch serve` a --webhook URL."
        )
    for each in outcomes:
        fix = "" if each["sent"] else "Check that webhook's URL, and that the server can reach it."
        yield Check(
            "alert", "ok" if each["sent"] else "fail", f"{each['endpoint']}: {each['outcome']}", fix
        )


def _check_python(python: str) -> Iterator[Check]:
    try:
        folder = ProbeFolder()
    except OSError as error:
        yield Check("probe", "fail", str(error), "Set TMPDIR to a folder that can be written.")
        return
    environment = job_environment()
    folder.add_to(environment)
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(
            [python, "-c", _SCRIPT],
            env=environment,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
        ) as child:
            try:
                yield from _judge(python, child)
            finally:
                child.kill()
    except OSError as error:
        yield Check("python", "fail", f"{python}: {error.strerror}", _PYTHON_FIX)
    finally:
        folder.remove()


def _answer(child: subprocess.Popen[bytes]) -> dict[str, Any] | None:
    assert child.stdout
    said = b""
    while select.select([child.stdout], [], [], IMPORT_SECONDS)[0] and (
        data := os.read(child.stdout.fileno(), 1 << 16)
    ):
        said += data
        if (line := said.partition(b"\nrankwatch ")[2]).endswith(b"\n"):
            return dict(json.loads(line))
    return None


def _judge(python: str, child: subprocess.Popen[bytes]) -> Iterator[Check]:
    found = _answer(child)
    if found is None or found["python"] < [3, 8]:
        yield Check(
            "python",
            "fail",
            f"{python} is not a working Python 3.8 or newer",
            _PYTHON_FIX,
        )
        return
    yield Check("python", "ok", f"{python}, version {'.'.join(map(str, found['python']))}")
    if "error" in found:
        yield Check(
            "torch", "fail", found["error"], "Give the Python that has torch with --python."
        )
    elif found["records_nccl" if found["nccl"] else "records_gloo"]:
        yield Check("torch", "ok", f"{found['torch']}, with a Flight Recorder")
    else:
        yield Check(
            "torch",
            "note",
            f"{found['torch']} has no Flight Recorder, so counters and stacks must do",
            "A newer torch gives verdicts the ops' numbers and sizes.",
        )
    if found["probe"]:
        yield Check("probe", "ok", "it loads")
    elif "error" not in found:
        yield Check(
            "probe",
            "fail",
            "it does not load",
            "That Python ignores PYTHONPATH: drop -I, -E or -S from its wrapper.",
        )
    try:
        spy.dump(child.pid)
        yield Check("ptrace", "ok", "py-spy reads the job's stacks")
    except spy.SpyError as error:
        yield Check(
            "ptrace",
            "note",
            str(error),
            "Verdicts keep the culprit's line, but not what it waits on. On a host, set "
            "kernel.yama.ptrace_scope to 1 or 0.",
        )
