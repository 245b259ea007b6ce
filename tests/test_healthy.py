"""Real gloo jobs that pause for good reasons, and must page nobody."""

import signal
import time

import pytest
from rig import JOBS, STALL_AFTER, run_command, start_tasks, torchrun, until

PAUSES = [
    "checkpoint evaluation",
    "compilers upload",
    "checkpoint_in_thread awaited_metrics polled_child",
    "slow_sample graph_replay",
    "marker_file overlapped_ops",
]


def assert_ends_quietly(rig, server, name, tasks):
    assert [task.wait(120) for task in tasks] == [0] * len(tasks), rig.output()
    server.job(name, "finished")
    assert server.incidents(name) == []


@pytest.mark.parametrize("pauses", PAUSES)
def test_pause_with_work(rig, server, name, pauses):
    ranks = 3 if "marker_file" in pauses else 2
    assert_ends_quietly(
        rig, server, name, start_tasks(rig, server, name, f"healthy.py pauses {pauses}", ranks)
    )


@pytest.mark.parametrize("pause", ["uneven_pipeline", "early_joiner"])
def test_rank_that_others_wait_for_by_design_is_no_straggler(rig, server, name, pause):
    tasks = start_tasks(
        rig, server, name, f"healthy.py pauses {pause}", env=lambda _: {"PAUSE_SECONDS": "28"}
    )
    assert_ends_quietly(rig, server, name, tasks)


@pytest.mark.parametrize("program", ["slow_start", "joins_again", "catches_an_exit", "generators"])
def test_rank_that_computes(rig, server, name, program):
    assert_ends_quietly(rig, server, name, start_tasks(rig, server, name, f"healthy.py {program}"))


def test_job_with_no_probe_whose_collectives_are_too_brief_to_sample(rig, server, name):
    job = ["env", "PYTHONPATH=", *torchrun(3), JOBS / "healthy.py", "spare_rank"]
    assert_ends_quietly(rig, server, name, [rig.start([*run_command(name), *job], server.env)])


def test_checkpoints_in_quick_succession_make_no_straggler(rig, server, name):
    tasks = start_tasks(
        rig,
        server,
        name,
        "healthy.py pauses" + " checkpoint" * 7,
        env=lambda _: {"PAUSE_SECONDS": "4.5"},
    )
    assert_ends_quietly(rig, server, name, tasks)


def test_rank_in_a_debugger_is_shown_and_pages_nobody(rig, server, name):
    tasks = start_tasks(rig, server, name, "healthy.py debugger")
    until(lambda: "rank 1 on node-1 is in a debugger" in server.job(name)["note"])
    time.sleep(STALL_AFTER + 2)
    tasks[1].stdin.write(b"continue\n")
    tasks[1].stdin.flush()
    assert_ends_quietly(rig, server, name, tasks)


def test_preempted_job_is_cancelled(rig, server, name):
    tasks = start_tasks(rig, server, name, "healthy.py preemptible")
    server.job(name, "running")
    for task in tasks:
        task.terminate()
    server.job(name, "cancelled")
    assert server.incidents(name) == []


def test_suspended_job_is_not_lost(rig, server, name):
    tasks = start_tasks(rig, server, name, "hangs.py on_cue")
    server.job(name, "running")
    rig.send(signal.SIGTSTP)
    server.job(name, "suspended")
    rig.send(signal.SIGSTOP)
    time.sleep(STALL_AFTER + 3)
    assert server.job(name)["state"] == "suspended"
    rig.send(signal.SIGCONT)
    server.job(name, "running")
    (rig.folder / "end").touch()
    assert_ends_quietly(rig, server, name, tasks)


def test_command_with_no_ranks(rig, server, name):
    env = server.env | {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}
    sleep = "import time; time.sleep(3); raise SystemExit(3)"
    assert (
        rig.call(
            "run", "--job", name, "--stall-after", "1", "python3", "-c", sleep, env=env
        ).returncode
        == 3
    )
    assert server.job(name, "failed")["exit_code"] == 3
    assert server.incidents(name) == []
