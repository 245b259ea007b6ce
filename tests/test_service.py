"""`rankwatch agent`, and the jobs that it finds."""

import os
import signal
import time

import pytest
from conftest import require
from rig import JOB_PYTHON, JOBS, RANKWATCH, free_port, torchrun, until
from test_hangs import HANGS, Hang, assert_names

from rankwatch.agent.service import SURVEY_SECONDS
from rankwatch.agent.survey import PROBE_SECONDS

STALL_AFTER = 6
SERVICE, JOB = b"RIG_PART=service", b"RIG_PART=job"


@pytest.fixture
def start(rig, server, name):
    """Starts the service in a namespace of its own, so that it sees no other test's jobs."""
    require(os.geteuid() == 0, "root")
    shell = rig.start(
        ["unshare", "--pid", "--fork", "--mount-proc", "sh"], server.env | {"RANKWATCH_JOB": name}
    )

    def start(command, part=JOB, with_probe=True):
        path = f"PYTHONPATH={rig.folder}/probe" * with_probe
        shell.stdin.write(f"{part.decode()} {path} {command} &\n".encode())
        shell.stdin.flush()

    start(f"{RANKWATCH} agent --stall-after {STALL_AFTER} --probe-dir probe", SERVICE, False)
    until((rig.folder / "probe/agent.sock").exists, explain=rig.output)
    return start


def under_torchrun(program):
    return f"{' '.join(torchrun(2))} {JOBS}/hangs.py {program}"


def start_tasks(start, program, file="hangs.py"):
    shared = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} WORLD_SIZE=2"
    for rank in 0, 1:
        start(f"{shared} RANK={rank} {JOB_PYTHON} {JOBS}/{file} {program}")


def until_both_advance(server, name):
    job = server.job(name, "running")
    ranks = lambda: server.get(f"/jobs/{job['id']}/ranks")["items"]  # noqa: E731 - one use
    until(lambda: [rank["state"] for rank in ranks()] == ["advancing"] * 2)


@pytest.mark.parametrize("with_probe", [True, False])
def test_job_that_run_did_not_start_is_found(rig, server, name, start, with_probe):
    start(under_torchrun("on_cue"), with_probe=with_probe)
    server.job(name, "running")
    time.sleep(STALL_AFTER + 2)
    assert server.incidents(name) == []
    (rig.folder / "hang").touch()
    incident = server.alert(name, rig=rig)
    assert_names(incident, "on_cue", HANGS["blocked"]._replace(says=()))
    assert ("#" in incident["op"]) == with_probe
    (rig.folder / "hang").unlink()
    server.alert(name, "resolved")
    (rig.folder / "end").touch()
    until(lambda: server.job(name)["ended_at"])
    assert len(server.incidents(name)) == 1


@pytest.mark.parametrize("late", ["2", "12"])
def test_spawned_ranks_that_are_slow_to_import_are_found(rig, server, name, start, late):
    start(f"LATE={late} PORT={free_port()} {JOB_PYTHON} {JOBS}/launched.py spawn", with_probe=False)
    until((rig.folder / "importing").exists, explain=rig.output)
    time.sleep(PROBE_SECONDS + 2 * SURVEY_SECONDS)
    (rig.folder / "imported").touch()
    latest = lambda: [(each["kind"], each["culprits"]) for each in server.incidents(name)]  # noqa: E731 - one use
    until(lambda: ("blocked", [1]) in latest(), explain=lambda: str(latest()))
    assert server.job(name)["world_size"] == 2


def test_ranks_that_joined_before_the_service_heard_them_are_known(rig, server, name, start):
    rig.send(signal.SIGSTOP, SERVICE)
    start(under_torchrun("blocked"))
    until(lambda: "opening shard" in rig.output())
    rig.send(signal.SIGCONT, SERVICE)
    assert server.alert(name)["op"] == "all_reduce #11 of group default"


def test_job_with_every_rank_stopped_is_suspended(rig, server, name, start):
    start_tasks(start, "on_cue")
    until_both_advance(server, name)
    rig.send(signal.SIGSTOP, JOB)
    server.job(name, "suspended")
    time.sleep(STALL_AFTER + 2)
    rig.send(signal.SIGCONT, JOB)
    until_both_advance(server, name)
    assert server.incidents(name) == []


def test_one_stopped_rank_is_frozen(rig, server, name, start):
    start_tasks(start, "stopped")
    assert_names(server.alert(name), "stopped", HANGS["stopped"])


def test_job_with_every_rank_terminated_is_cancelled(rig, server, name, start):
    start_tasks(start, "on_cue")
    until_both_advance(server, name)
    for number in signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT:  # So that both get it at once.
        rig.send(number, JOB)
    assert until(lambda: (job := server.job(name))["ended_at"] and job)["state"] == "cancelled"
    assert server.incidents(name) == []


@pytest.mark.parametrize("program", ["preemptible", "preempted_by_exception", "preempted_by_flag"])
def test_job_that_handles_its_preemption_pages_nobody(rig, server, name, start, program):
    start_tasks(start, program, "healthy.py")
    until_both_advance(server, name)
    rig.send(signal.SIGTERM, JOB)
    until(lambda: server.job(name)["ended_at"])
    assert server.incidents(name) == []


def test_rank_that_gives_up_is_blamed_though_it_handles_preemption(rig, server, name, start):
    start(under_torchrun("gives_up_though_preemptible"))
    assert_names(server.alert(name), "gives_up_though_preemptible", Hang("crashed", [1]))
