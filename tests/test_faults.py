"""Faults of the monitor itself.

Each is visible, and none is taken for a healthy job or harms one.
"""

import contextlib
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import pytest
from conftest import require
from rig import (
    JOB_PYTHON,
    JOBS,
    STALL_AFTER,
    Server,
    children_of,
    free_port,
    line_of,
    run_command,
    start_tasks,
    text_of,
    torchrun,
    until,
)


@pytest.fixture
def own(rig, receiver):
    return Server(rig, receiver=receiver)


def start_job(rig, server, name, **options):
    tasks = start_tasks(rig, server, name, "hangs.py on_cue", **options)
    server.job(name, "running")
    return tasks


def recover_and_finish(rig, server, name, tasks):
    """The job goes on and ends well, and it had one incident and one alert in all."""
    (rig.folder / "hang").unlink()
    server.alert(name, "resolved")
    (rig.folder / "end").touch()
    assert [task.wait(90) for task in tasks] == [0, 0]
    server.job(name, "finished")
    [incident] = server.incidents(name)
    assert (incident["kind"], incident["culprits"]) == ("blocked", [1])
    opened = {
        headers["webhook-id"]
        for _, headers, body, _ in server.receiver.requests
        if b"incident.opened" in body
    }
    assert len(opened) == 1


def restart(server):
    server.kill()
    time.sleep(STALL_AFTER + 1)
    server.start()


def test_server_killed_while_healthy_mid_delivery_and_mid_hang(rig, own, name):
    tasks = start_job(rig, own, name)
    samples = until(lambda: own.get(f"/jobs/{own.job(name)['id']}/history")["items"])
    restart(own)
    until(lambda: own.http.get("/healthz").json()["jobs"])
    assert own.get(f"/jobs/{own.job(name, 'running')['id']}/history")["items"][-1] == samples[-1]
    own.receiver.gate.clear()
    (rig.folder / "hang").touch()
    own.alert(name)
    own.kill()
    own.receiver.gate.set()
    own.start()
    until(lambda: own.get("/deliveries", state="sent")["items"])
    restart(own)
    until(lambda: "rankwatch_diagnoses_total 0.0" not in own.http.get("/metrics").text)
    assert own.job(name)["state"] == "stalled"
    recover_and_finish(rig, own, name, tasks)


def test_server_that_was_stopped_declares_no_node_lost(rig, own, name):
    start_job(rig, own, name)
    own.process.send_signal(signal.SIGSTOP)
    time.sleep(STALL_AFTER + 3)
    own.process.send_signal(signal.SIGCONT)
    time.sleep(4)
    assert (own.job(name)["state"], own.incidents(name)) == ("running", [])


def test_crash_while_the_server_is_away_is_reported_when_it_returns(rig, own, name):
    tasks = start_job(rig, own, name)
    own.kill()
    (rig.folder / "crash").touch()
    assert [task.wait(90) for task in tasks] == [1, 1]
    own.start()
    assert (own.alert(name)["kind"], own.alert(name)["culprits"]) == ("crashed", [1])
    own.job(name, "failed")
    until(lambda: not rig.living(b"RIG_NODE"))


@pytest.mark.parametrize("trouble", ["locked", "full", "restarted"])
def test_database_trouble_is_visible_and_loses_no_alert(rig, receiver, name, trouble, request):
    postgres = request.getfixturevalue("postgres") if trouble == "restarted" else None
    server = Server(rig, receiver=receiver, db=postgres and postgres.new_database())
    tasks = start_job(rig, server, name)
    with contextlib.ExitStack() as mend:
        if postgres:
            postgres.stop()
            mend.callback(postgres.start)
        elif trouble == "locked":
            connection = mend.enter_context(
                contextlib.closing(sqlite3.connect(rig.folder / "db", timeout=30))
            )
            connection.execute("BEGIN EXCLUSIVE")
        else:
            before = resource.prlimit(
                server.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY)
            )
            mend.callback(resource.prlimit, server.process.pid, resource.RLIMIT_FSIZE, before)
        (rig.folder / "hang").touch()
        until(lambda: server.http.get("/healthz").status_code == 503)
        until(lambda: f'job_hung{{training_job="{name}"}} 1' in server.http.get("/metrics").text)
        assert "rankwatch_database_up 0" in server.http.get("/metrics").text
    server.alert(name)
    until(lambda: server.http.get("/healthz").status_code == 200)
    recover_and_finish(rig, server, name, tasks)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_lost_agent_is_shown_and_is_no_incident(rig, own, name, number):
    tasks = start_job(rig, own, name)
    os.kill(children_of(tasks[1].pid)[1], number)
    until(lambda: own.job(name)["note"] == "the agent on node-1 is silent")
    time.sleep(STALL_AFTER + 1)
    assert (own.job(name)["state"], own.http.get("/healthz").json()["silent_agents"]) == (
        "running",
        1,
    )
    (rig.folder / "end").touch()
    assert [task.wait(90) for task in tasks] == [0, 0]
    time.sleep(2)
    assert own.incidents(name) == []


def test_rank_that_outlives_its_launcher_is_still_named(rig, server, name):
    port, nodes = free_port(), []
    for node in 0, 1:
        launcher = torchrun(1, "--nnodes=2", f"--node_rank={node}", f"--master_port={port}")
        command = [*run_command(name, node=f"node-{node}"), *launcher, JOBS / "hangs.py", "on_cue"]
        nodes.append(rig.start(command, server.env))
    until(lambda: server.job(name, "running")["ranks_reporting"] == 2)
    os.kill(children_of(nodes[1].pid)[0], signal.SIGKILL)
    nodes[1].wait(60)
    (rig.folder / "hang").touch()
    incident = server.alert(name, rig=rig)
    assert incident["culprits"] == [1]
    assert "the launcher of rank 1 on node-1 has ended" in text_of(incident)


def test_job_that_is_killed_and_at_once_started_again_is_watched(rig, server, name):
    tasks = start_job(rig, server, name)
    rig.send(signal.SIGKILL)
    for task in tasks:
        task.wait()
    start_tasks(rig, server, name, "hangs.py blocked")
    until(lambda: [each for each in server.receiver.alerts(name) if each["kind"] == "blocked"])


def patched_agent(rig, code):
    """The variables that make an agent, but not its job, run this code first."""
    (rig.folder / "sitecustomize.py").write_text(
        f"import sys\nif 'run' in sys.orig_argv[:3]:\n    {code}"
    )
    return {"PYTHONPATH": str(rig.folder)}


def test_py_spy_that_hangs_is_named_and_the_line_is_still_found(rig, server, name):
    (rig.folder / "py-spy").write_text("#!/bin/sh\nexec sleep 600")
    (rig.folder / "py-spy").chmod(0o755)
    env = patched_agent(
        rig, f"import rankwatch.agent.spy as spy; spy.executable = lambda: '{rig.folder}/py-spy'"
    )
    start_tasks(rig, server, name, "hangs.py blocked", env=lambda _: env)
    text = text_of(server.alert(name))
    assert line_of("hangs.py", "culprit", "blocked")[0] in text
    assert "py-spy gave no answer" in text


def test_clocks_that_differ_by_an_hour_change_nothing(rig, server, name):
    require(shutil.which("faketime"), "faketime")
    shift = ["faketime", "-f", "+1h"]
    shared = server.env | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
    }
    for rank, prefix in enumerate(([], shift)):
        command = [
            *prefix,
            *run_command(name, node=f"node-{rank}"),
            JOB_PYTHON,
            JOBS / "hangs.py",
            "raises",
        ]
        rig.start(command, shared | {"RANK": str(rank)})
    incident = server.alert(name, rig=rig)
    assert incident["summary"].startswith("rank 1 on node-1 raised FloatingPointError")
    assert incident["began_at"] <= incident["opened_at"]


def test_cut_network_between_nodes(rig):
    """All three hosts are namespaces of this test.

    The rule cuts the ranks' traffic and not the agents'.
    """
    require(shutil.which("nft") and os.geteuid() == 0, "nftables, as root,")
    hosts = [f"rw-{rig.tag[:6]}-{index}" for index in range(2)]

    def on(host, command):
        return ["ip", "netns", "exec", hosts[host], *command.split()]

    with contextlib.ExitStack() as undo:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host], check=True)
            undo.callback(subprocess.run, ["ip", "netns", "delete", host])
        subprocess.run(
            on(0, f"ip link add wire type veth peer name wire netns {hosts[1]}"), check=True
        )
        for host in 0, 1:
            for step in (
                f"address add 10.77.0.{host + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                subprocess.run(on(host, f"ip {step}"), check=True)
        env = {
            "RANKWATCH_TOKEN": "t",
            "RANKWATCH_SERVER": "http://10.77.0.1:7430",
            "GLOO_SOCKET_IFNAME": "wire",
        }
        env |= {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        rankwatch = run_command("")[0]
        rig.start(on(0, f"{rankwatch} serve --host 10.77.0.1"), env)
        for host in 0, 1:
            command = [
                *on(host, ""),
                *run_command("cut", node=f"node-{host}"),
                sys.executable,
                JOBS / "hangs.py",
                "on_cue",
            ]
            rig.start(command, env | {"RANK": str(host)})

        def status():
            return rig.call(
                *on(0, f"{rankwatch} status")[1:], program="ip", env=env
            ).stdout.decode()

        until(lambda: "running" in status(), explain=rig.output)
        rules = (
            "table inet cut {\n chain in {\n type filter hook input priority 0; iif wire tcp "
            "sport != 7430 drop;\n }\n}\n"
        )
        subprocess.run(on(1, "nft -f -"), input=rules.encode(), check=True)
        until(lambda: "stalled" in status())
        assert "all entered all_reduce" in status() or "never finishes all_reduce" in status(), (
            status()
        )
        subprocess.run(on(1, "nft delete table inet cut"), check=True)
        until(lambda: "running" in status())
        subprocess.run(on(1, "ip link set wire down"), check=True)
        until(lambda: "node-1 has fallen silent" in status())
