"""Real gloo jobs that hang or crash, each judged by its first alert."""

import fcntl
import re
import signal
import subprocess
import time
from typing import NamedTuple

import pytest
from rig import JOBS, free_port, line_of, run_command, start_tasks, text_of, torchrun, until


class Hang(NamedTuple):
    kind: str
    culprits: list[int]
    says: tuple[str, ...] = ()
    ranks: int = 2


STUCK_SAMPLE, STUCK_TASK = (
    line_of("hangs.py", marker)[0] for marker in ("stuck sample", "stuck task")
)
HANGS = {
    "blocked": Hang(
        "blocked", [1], ("a pipe", "all_reduce", "rank 1 printed: opening shard seventeen")
    ),
    "loader": Hang("blocked", [0], (STUCK_SAMPLE, "DataLoader worker")),
    "spawned_loader": Hang("blocked", [0], (STUCK_SAMPLE, "DataLoader worker")),
    "gil": Hang("blocked", [1], ("holds the GIL",)),
    "gil_in_thread": Hang("blocked", [1], ("holds the GIL",)),
    "runaway_regex": Hang("slow", [1], ("CPU",)),
    "file_lock": Hang("blocked", [1], (r"cache\.lock, held by pid \d+",)),
    "prompt": Hang("blocked", [0], ("stdin", "Overwrite the checkpoint")),
    "silent_service": Hang("blocked", [1], (r"socket to 127\.0\.0\.1:\d+",)),
    "dead_file": Hang("blocked", [1], (r"shard\.tar \(mount /",)),
    "stuck_child": Hang("blocked", [1], ("child sleep",)),
    "stuck_pool": Hang("blocked", [1], (STUCK_TASK,)),
    "stuck_future": Hang("blocked", [1], (STUCK_TASK,)),
    "stuck_coroutine": Hang("blocked", [1]),
    "deep_in_a_library": Hang("blocked", [1]),
    "lock_held_by_a_stuck_thread": Hang("blocked", [1], ("thread uploader waits on a pipe",)),
    "childs_pipe_is_full": Hang("blocked", [1], (r"communicate\(\)",)),
    "key_never_set": Hang("blocked", [1], ("key in the job's store",)),
    "queue_beside_telemetry": Hang("blocked", [1], ("queue",)),
    "pipe_beside_a_busy_child": Hang("blocked", [1], ("a pipe",)),
    "marker_never_written": Hang("blocked", [0, 1], ("polls",)),
    "trains_in_a_thread": Hang("blocked", [1]),
    "two_culprits": Hang("blocked", [0, 2], ranks=3),
    "chain_of_groups": Hang("blocked", [3], ("rank 2 waits for rank 3", "ranks 0-1 wait"), 4),
    "blocked_behind_irecv": Hang("blocked", [2], ranks=3),
    "blocked_with_async_op": Hang("blocked", [1]),
    "store_barrier": Hang("blocked", [1]),
    "never_exits": Hang("blocked", [1], ("never exits", "uploader")),
    "stopped": Hang("frozen", [1]),
    "before_joining": Hang("rendezvous", [1], ("init_process_group",)),
    "before_joining_again": Hang("rendezvous", [1], ("init_process_group",)),
    "new_group_on_one_rank": Hang("rendezvous", [0], ("new_group",), 3),
    "other_op": Hang("mismatch", [0], ("called all_reduce", "called barrier"), 3),
    "raises_into_a_barrier": Hang("mismatch", [1], ("handling KeyError",), 3),
    "group_order": Hang("deadlock", [0, 1]),
    "send_cycle": Hang("deadlock", [0, 1, 2], ("send to rank 1",), 3),
    "irecv_cycle": Hang("deadlock", [0, 1]),
    "different_roots": Hang("transport", [], ("broadcast",)),
    "raises": Hang("crashed", [1], ("FloatingPointError", "loss is nan at step 11")),
    "raises_and_cleans_up": Hang("crashed", [1], ("KeyError",)),
    "raises_after_a_caught_exit": Hang("crashed", [1], ("KeyError",)),
    "segfault": Hang("crashed", [1], ("SIGSEGV",)),
    "interrupted": Hang("crashed", [1], ("KeyboardInterrupt", "who sent the signal")),
    "hard_exit": Hang("crashed", [1], ("code 3",)),
    "fewer_batches": Hang("crashed", [0], ("code 0",)),
    "straggler": Hang("straggler", [1], (r"\d+% longer",)),
}


def assert_names(incident, program, hang):
    text = f"{text_of(incident)}\n{incident['advice']}"
    assert (incident["kind"], incident["culprits"]) == (hang.kind, hang.culprits), text
    assert all(line in text_of(incident) for line in line_of("hangs.py", "culprit", program)), text
    for pattern in hang.says:
        assert re.search(pattern, text), f"{pattern} is not in:\n{text}"


@pytest.mark.parametrize("program", HANGS)
def test_first_alert_names_the_culprit_and_its_line(rig, server, name, program):
    hang = HANGS[program]
    options = ["--busy-after", "8"] if hang.kind == "slow" else []
    start_tasks(rig, server, name, f"hangs.py {program}", hang.ranks, options)
    incident = server.alert(name, rig=rig)
    assert_names(incident, program, hang)
    assert incident["culprit_nodes"] == [f"node-{rank}" for rank in hang.culprits]
    assert len(server.incidents(name)) == 1


def test_waiting_rank_shows_its_ops_newest_first(rig, server, name):
    start_tasks(rig, server, name, "hangs.py blocked")
    job_id = server.alert(name)["job_id"]
    ops = server.get(f"/jobs/{job_id}/ranks/0")["recent_ops"]
    assert [(op["op"], op["finished"]) for op in ops[:3]] == [
        ("all_reduce #11", False),
        ("all_reduce #10", True),
        ("all_reduce #9", True),
    ]
    assert server.get(f"/jobs/{job_id}/ranks/1")["rank"]["op"].startswith("after all_reduce #10")


def test_ranks_that_raise_alike_are_one_incident(rig, server, name):
    start_tasks(rig, server, name, "hangs.py all_raise")
    server.job(name, "failed")
    [incident] = server.incidents(name)
    assert_names(incident, "all_raise", Hang("crashed", [0, 1], ("bad config",)))


def test_rank_that_leaves_its_group_early_is_blamed(rig, server, name):
    """Its sockets close, and its peer fails, only if a garbage collection happens to run."""
    start_tasks(rig, server, name, "hangs.py leaves_group_early")
    incident = server.alert(name)
    assert incident["culprits"] == [1]
    assert re.search("(destroyed its|left the) process group", text_of(incident))


def test_unequal_sizes_never_blame_the_rank_that_aborts(rig, server, name):
    start_tasks(rig, server, name, "hangs.py other_size", 3)
    incident = server.alert(name, rig=rig)
    assert incident["kind"] == "mismatch", text_of(incident)
    assert incident["culprits"] in ([], [0])


def test_update_says_where_the_call_sites_parted(rig, server, name):
    start_tasks(rig, server, name, "hangs.py extra_barrier", 3)
    assert server.alert(name)["culprits"] == [0]
    assert line_of("hangs.py", "origin")[0] in text_of(server.alert(name, "updated"))


def test_output_that_nobody_reads_is_named(rig, server, name):
    start_tasks(rig, server, name, "hangs.py full_stdout", stdout=subprocess.PIPE)
    assert_names(
        server.alert(name), "full_stdout", Hang("blocked", [1], ("stdout, which nobody reads",))
    )


UNDER_TORCHRUN = {
    "blocked": Hang("blocked", [1], ("printed: opening shard",)),
    "aborts": Hang("crashed", [1], ("SIGABRT",)),
    "interrupted": HANGS["interrupted"],
    "ends_without_joining": Hang("rendezvous", [1], ("exited with code 0.* without joining",)),
}


@pytest.mark.parametrize("program", UNDER_TORCHRUN)
def test_ranks_that_share_their_output_and_launcher_are_told_apart(rig, server, name, program):
    rig.start([*run_command(name), *torchrun(2), JOBS / "hangs.py", program], server.env)
    assert_names(server.alert(name, rig=rig), program, UNDER_TORCHRUN[program])


def test_dead_node_is_blamed_not_its_waiters(rig, server, name):
    start_tasks(rig, server, name, "hangs.py on_cue")
    server.job(name, "running")
    rig.send(signal.SIGSTOP, b"RIG_NODE=1.")
    incident = server.alert(name)
    assert (incident["kind"], incident["culprit_nodes"]) == ("node_lost", ["node-1"])
    rig.send(signal.SIGCONT, b"RIG_NODE=1.")
    assert server.alert(name, "resolved")["id"] == incident["id"]


def test_hang_inside_graphs_is_told_from_their_replay(rig, server, name):
    tasks = start_tasks(rig, server, name, "hangs.py replays_graphs", options=["--busy-after", "3"])
    until(lambda: "no collective" in server.job(name)["note"], explain=rig.output)
    time.sleep(8)
    assert server.incidents(name) == []
    with open(rig.folder / "gpu") as gpu:
        fcntl.flock(gpu, fcntl.LOCK_EX)
        incident = server.alert(name, rig=rig)
    says = ("waited for its GPU", *line_of("hangs.py", "in the graph"))
    assert_names(incident, "replays_graphs", Hang("unexplained", [], says))
    assert server.alert(name, "resolved")["resolution"] == "the job went on"
    (rig.folder / "end").touch()
    assert [task.wait(90) for task in tasks] == [0, 0]


def test_pause_that_the_job_came_back_from_is_learnt_for_later_runs(rig, server, name):
    for _ in range(2):
        tasks = start_tasks(rig, server, name, "hangs.py long_pause 9")
        assert [task.wait(90) for task in tasks] == [0, 0]
        assert server.alert(name, "resolved")
    assert len(server.receiver.alerts(name)) == 1


def test_elastic_restart_is_a_new_attempt_of_the_same_job(rig, server, name):
    launcher = torchrun(
        2, "--max_restarts=1", "--rdzv_backend=c10d", f"--rdzv_endpoint=127.0.0.1:{free_port()}"
    )
    job = rig.start(
        [*run_command(name), *launcher, JOBS / "hangs.py", "crashes_once"],
        server.env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
    )
    assert job.wait(120) == 0, rig.output()
    assert server.job(name, "finished")["attempt"] == 2
    [incident] = server.incidents(name)
    assert (incident["kind"], incident["culprits"], incident["attempt"]) == ("crashed", [1], 1)
    assert incident["resolved_at"]


def test_abort_saves_the_evidence_then_ends_every_node_with_75(rig, server, name):
    tasks = start_tasks(rig, server, name, "hangs.py gil", options=["--on-hang", "abort"])
    assert [task.wait(90) for task in tasks] == [75, 75]
    server.job(name, "failed")
    [incident] = server.incidents(name)
    assert (incident["culprits"], incident["resolution"]) == ([1], "the job was aborted")
    assert server.get(f"/dumps/{incident['dump_id']}")["answered"] == 2
    until(lambda: not rig.living())


def test_abort_leaves_a_warning_alone(rig, server, name):
    tasks = start_tasks(
        rig,
        server,
        name,
        "healthy.py pauses evaluation",
        options=["--on-hang", "abort", "--busy-after", "2"],
    )
    assert server.alert(name)["severity"] == "warning"
    assert [task.wait(90) for task in tasks] == [0, 0]
