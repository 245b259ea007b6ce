"""Tokens, logins, secrets and limits."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import httpx
import pytest
from conftest import require
from rig import RANKWATCH, Server, free_port, start_tasks, until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from rankwatch.wire import messages
from rankwatch.wire.messages import Exit, Hello, Report, Roster
from rankwatch.wire.observations import Frame, Inspection, Line, Process, Task
from rankwatch.wire.passes import login_link, write_pass


def certificate(folder):
    cert, key = folder / "cert.pem", folder / "key.pem"
    options = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext "
        "subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        ["openssl", *options.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    return cert, key


def make_token(server, scope, name):
    return (
        server.rig.call("token", "create", "--db", server.db, "--scope", scope, name)
        .stdout.decode()
        .strip()
    )


def status_with(server, token, method="GET", path="/api/v1/jobs"):
    return server.http.request(
        method, path, headers={"Authorization": f"Bearer {token}"}
    ).status_code


@contextlib.contextmanager
def agent(server, name, token=None, version=messages.VERSION, **hello):
    address, headers = messages.address(server.url, token or server.token)
    with connect(
        address, additional_headers=headers | {messages.VERSION_HEADER: str(version)}, proxy=None
    ) as socket:
        with contextlib.suppress(ConnectionClosed):
            socket.send(messages.encode(Hello(os.urandom(4).hex(), name, name, "node", **hello)))
        yield socket


def refusal(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            socket.recv(30)
    return closed.value.rcvd.reason


def test_scopes_and_revocation(rig):
    server = Server(rig)
    tokens = {
        scope: make_token(server, scope, f"{scope}-token") for scope in ("agent", "read", "admin")
    }
    until(lambda: status_with(server, tokens["admin"]) == 200)
    assert [status_with(server, token) for token in (*tokens.values(), "wrong")] == [
        403,
        200,
        200,
        401,
    ]
    assert [
        status_with(server, token, "POST", "/api/v1/incidents/x/acknowledge")
        for token in tokens.values()
    ] == [403, 403, 404]
    assert [
        status_with(server, tokens["agent"], path=path)
        for path in ("/", "/metrics", "/api/v1/incidents")
    ] == [403] * 3
    with agent(server, "job", tokens["read"]) as socket:
        assert "refuses the token" in refusal(socket)
    listed = rig.call("token", "list", "--db", server.db).stdout.decode()
    assert "read-token" in listed
    with contextlib.closing(sqlite3.connect(rig.folder / "db")) as connection:
        assert not any(
            token in listed + "".join(connection.iterdump()) + rig.output()
            for token in tokens.values()
        )
    assert (rig.folder / "db").stat().st_mode & 0o077 == 0
    assert rig.call("token", "revoke", "--db", server.db, "read-token").returncode == 0
    until(lambda: status_with(server, tokens["read"]) == 401)


def test_agent_cannot_write_into_another_tokens_job(server, name):
    other = make_token(server, "agent", name)
    until(lambda: status_with(server, other) == 403)
    with agent(server, name) as own:
        job_id = messages.DOWNWARD.decode(own.recv(30)).job_id
        with agent(server, name, other, job_id=job_id) as stranger:
            assert messages.DOWNWARD.decode(stranger.recv(30)).job_id != job_id
            stranger.send(messages.encode(Report(exit=Exit(1))))
            refusal(stranger)
        assert server.get(f"/jobs/{job_id}")["ended_at"] is None


def test_last_report_that_is_sent_twice_makes_no_second_job(server, name):
    job_id = ""
    for _ in range(2):
        with agent(server, name, job_id=job_id, leaving=True) as socket:
            job_id = messages.DOWNWARD.decode(socket.recv(30)).job_id
            socket.send(messages.encode(Report(exit=Exit(0))))
            assert refusal(socket) == ""
        assert server.job(name, "finished")["id"] == job_id


def test_login_cookie_is_safe_and_other_sites_cannot_use_it(server):
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        expired = write_pass(server.token, "login", "admin", 1)
        assert [
            browser.get("/login", params={"code": code}).status_code
            for code in (expired, "admin.99999999999.00", "é")
        ] == [401] * 3
        answer = browser.get(login_link(server.url, server.token, "//elsewhere.invalid"))
        assert answer.headers["location"] == "/"
        assert re.search(r"HttpOnly.*SameSite=lax", answer.headers["set-cookie"])
        assert server.token not in answer.headers["set-cookie"]
        assert "default-src 'none'" in browser.get("/").headers["content-security-policy"]
        tries = [
            {},
            {"origin": "http://127.0.0.1:1"},
            {"sec-fetch-site": "same-site"},
            {"origin": server.url},
        ]
        assert [
            browser.post("/incidents/x/acknowledge", headers=each).status_code for each in tries
        ] == [403, 403, 403, 404]


def test_tls_works_directly_and_a_strangers_certificate_is_refused(rig):
    port, (cert, key) = free_port(), certificate(rig.folder)
    env = {"RANKWATCH_TOKEN": "t", "RANKWATCH_SERVER": f"https://127.0.0.1:{port}"}
    trusting = env | {"SSL_CERT_FILE": str(cert)}
    rig.start([RANKWATCH, "serve", "--port", port, "--tls-cert", cert, "--tls-key", key], env)
    until(lambda: rig.call("status", env=trusting).returncode == 0)
    assert rig.call("run", "--job", "sealed", "true", env=trusting).stderr == b""
    assert b"sealed" in rig.call("status", env=trusting).stdout
    assert b"certificate verify failed" in rig.call("run", "true", env=env).stderr


def test_secrets_in_argv_environment_and_output_never_reach_the_server(rig, receiver, name):
    server = Server(rig, receiver=receiver)
    secrets = ["argv-secret-1", "env-secret-22", "url-secret-333", "hf_" + "a1" * 17, "from-a-file"]
    env = {
        "WANDB_API_KEY": secrets[1],
        "NCCL_PROXY": f"http://u:{secrets[2]}@h",
        "UNLISTED": secrets[2],
        "TO_LOAD": secrets[4],
        "TO_PRINT": " ".join(secrets[1::2]),
    }
    start_tasks(rig, server, name, f"hangs.py leaks --api-key {secrets[0]}", env=lambda _: env)
    incident = server.alert(name)
    server.job(name, "failed")
    assert "***" in str(incident["evidence"])
    job = f"/jobs/{incident['job_id']}"
    told = [
        incident,
        server.get(job),
        server.get(f"{job}/nodes"),
        server.get(f"/incidents/{incident['id']}/file"),
    ]
    assert [secret for secret in secrets if secret in str(told)] == []


def test_another_user_cannot_reach_a_probe(rig, server):
    require(os.geteuid() == 0, "root")
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o1777)
        rig.start([RANKWATCH, "run", "cat"], server.env | {"TMPDIR": shared})
        socket = until(lambda: list(Path(shared).glob("*/agent.sock")))[0]
        for attempt in (
            f"ls {socket.parent}",
            f"test -w {socket}",
            f"touch {socket.parent}/usercustomize.py",
            f"mv {socket.parent} {shared}/mine",
        ):
            assert (
                subprocess.run(attempt.split(), user="nobody", capture_output=True).returncode != 0
            ), attempt
        done = rig.call("agent", "--probe-dir", shared, env=server.env)
        assert (done.returncode, b"another user can write" in done.stderr) == (2, True)


def test_agent_of_another_wire_version_is_told_so(server, name):
    with agent(server, name, version=99) as socket:
        assert "wire version 1, and this agent 99" in refusal(socket)


def inspected(frames):
    return Report(inspections=(Inspection(1, 0, (Task(1, 1, "main", frames),)),))


OVERSIZED_GROUP = {
    "id": "g",
    "name": "g",
    "backend": "gloo",
    "runs": [(0, 2**18, 1)] * 9,
    "timeout_seconds": 1,
}
EXCESSES = {
    "size": (lambda: b"z" + zlib.compress(bytes(messages.MAX_MESSAGE_BYTES + 1)), "larger than"),
    "ranks": (
        lambda: Report(roster=Roster(0, (Process(1, 0, 2**21, "joined"),), ())),
        "world_size",
    ),
    "group": (lambda: Report(roster=Roster(0, (), (OVERSIZED_GROUP,))), "members"),
    "depth": (lambda: inspected((Frame("f", 1, "f"),) * 1000), "length <= 256"),
    "text": (lambda: Report(output=(Line("x" * 100_000, 0),)), "length <= "),
    "rate": (lambda: Report(), "reports a second"),
}


@pytest.mark.parametrize("excess", EXCESSES)
def test_input_past_a_limit_is_refused_and_other_jobs_go_on(server, name, excess):
    make, reason = EXCESSES[excess]
    message = make() if excess == "size" else messages.encode(make())
    with agent(server, name) as socket:
        with contextlib.suppress(ConnectionClosed):
            for _ in range(600 if excess == "rate" else 1):
                socket.send(message)
        assert reason in refusal(socket)
    assert (
        server.rig.call("run", "--job", f"{name}-next", sys.executable, "-V", env=server.env).stderr
        == b""
    )
    assert server.job(f"{name}-next", "finished")


def test_jobs_and_agents_past_their_limits_are_refused(rig):
    (rig.folder / "sitecustomize.py").write_text(
        "import rankwatch.server.monitor as m; m.MAX_JOBS_PER_TOKEN = m.MAX_AGENTS_PER_JOB = 1"
    )
    rig.environment["PYTHONPATH"] = str(rig.folder)
    server = Server(rig)
    with agent(server, "first") as first:
        first.recv(30)
        for job, reason in ("first", "at most 1 agents"), ("second", "at most 1 live jobs"):
            with agent(server, job) as socket:
                assert reason in refusal(socket)
        first.send(messages.encode(Report(exit=Exit(0))))
        server.job("first", "finished")


def test_oversized_form_is_refused(server):
    assert server.http.post("/login", content=b"token=" + b"x" * (1 << 20)).status_code == 413
