"""The agent's own logic, where no job is needed."""

import contextlib
import os
import socket
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import until

from rankwatch.agent import hardware, procfs
from rankwatch.agent.activity import ActivityMeter
from rankwatch.agent.inspector import Inspector
from rankwatch.agent.launch import job_key, launch_of
from rankwatch.agent.output import OutputDigest
from rankwatch.agent.probe_link import Identity, ProbeLink, Reading
from rankwatch.agent.rank import Rank
from rankwatch.agent.redaction import redact
from rankwatch.agent.stillness import Habit
from rankwatch.agent.watcher import Watcher
from rankwatch.diagnosis.wording import rank_list
from rankwatch.wire.messages import Settings
from rankwatch.wire.observations import Launch

KEY = "Zq7" * 12


@pytest.mark.parametrize(
    "text",
    [
        f"token is hf_{KEY}",
        f"python train.py --hf-token {KEY} --lr 1",
        f"--wandb_api_key={KEY}",
        f"postgres://ana:{KEY}@db/x",
        f"https://{KEY}@github.com/a/b",
        f"{{'password': '{KEY} more'}}",
        f"AWS_SECRET_ACCESS_KEY={KEY}",
        f"GET /b/k?X-Amz-Signature={KEY}&a=1",
        f"Authorization: Bearer {KEY}",
        f"https://hooks.slack.com/services/T/B/{KEY}",
    ],
)
def test_secret_is_removed(text):
    assert KEY not in redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer gpt2 --max-tokens 512",
        "tokens: 100",
        "KeyError: 'labels'",
        "http://host:80/a@b",
    ],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text


def test_rare_error_survives_thousands_of_harmless_lines():
    digest = OutputDigest()
    digest.feed(1, b"\x1b[31mFailed to initialize RSMI\x1b[0m device mutex\r\n", 0)
    for number in range(5000):
        digest.feed(1, f"sample {chr(97 + number % 26) * (number // 26 + 1)} is long\n".encode(), 1)
    lines = digest.lines(2)
    assert lines[0].text == "Failed to initialize RSMI device mutex"
    assert len(lines) <= 120


@given(st.binary(max_size=300), st.integers(0, 300))
def test_output_is_the_same_however_it_is_cut(data, cut):
    whole, parts = OutputDigest(), OutputDigest()
    whole.feed(1, data, 0)
    parts.feed(1, data[:cut], 0)
    parts.feed(1, data[cut:], 0)
    assert whole.lines(0) == parts.lines(0)


def test_end_of_the_command_among_other_events_does_not_block_the_agent():
    watcher, (reader, writer) = Watcher(os.getpid(), Settings(), print), os.pipe()
    watcher.on_readable(reader, lambda: watcher.ignore(reader) or watcher.command_ended(3))
    os.write(writer, b"exit")
    watcher.wake()
    listener = threading.Thread(target=watcher.listen, args=(1,), daemon=True)
    listener.start()
    listener.join(10)
    assert (listener.is_alive(), watcher.exit.code) == (False, 3)


def test_probe_that_was_silent_is_inspected_again_as_soon_as_it_speaks(rig):
    ours, probe = socket.socketpair()
    rank = Rank(rig.start(["sleep", "600"]).pid, Identity(0, 2, "joined"), 0, 30)
    rank.link, inspector, now = ProbeLink(ours), Inspector(lambda: None, {}), 10
    rank.begins_standstill(now, None)

    def answer():
        asked = probe.recv(64, socket.MSG_DONTWAIT).decode()
        rank.tick.at = now
        inspector.take(rank, Reading(asked, 0, [], None, (), (), 0, "", 0, None))

    with ours, probe, contextlib.closing(inspector):
        assert not until(lambda: inspector.step(rank, now))[0].answered
        answer()
        inspector.step(rank, now)
        answer()
        assert until(lambda: inspector.step(rank, now))[0].answered


@pytest.mark.parametrize(("state", "works"), [("R", True), ("S", False)])
def test_short_children_that_queue_for_a_core_work(monkeypatch, state, works):
    """Each lives through one sample, and gets 8% of a core."""
    meter, child = ActivityMeter(os.getpid()), procfs.Stat("cc", state, 1, 0.04, 0, 1, 0, 0)
    monkeypatch.setattr(procfs, "stat", lambda path: child if isinstance(path, int) else None)
    for number in range(1, 4):
        meter.sample(number / 2, [-number], {}, set())
    assert (-3 in [each.pid for each in meter.activity(2)]) == works


def test_long_steps_become_usual_and_a_rare_checkpoint_does_not():
    steps, checkpoints = Habit(28), Habit(28)
    for number in range(1, 6):
        steps.note(10 * number, 10)
        checkpoints.note(3600 * number, 10)
    assert (steps.threshold(50), checkpoints.threshold(18_000)) == (15, 1)


@pytest.mark.parametrize(
    ("command", "launch"),
    [
        ("torchrun --standalone --nproc-per-node 8 t.py --nnodes 9", Launch(1, False, None, "")),
        (
            "python -m torch.distributed.launch --nnodes=2 --node_rank 1 --master_addr h t.py",
            Launch(2, False, 1, "h:29500"),
        ),
        (
            "/v/bin/torchrun --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint h -m pkg",
            Launch(2, True, None, "h:29400"),
        ),
        ("python train.py", None),
    ],
)
def test_launchers_arguments(command, launch):
    assert launch_of(command.split(), {}) == launch


def test_job_is_known_by_its_name_its_scheduler_or_its_master():
    two_nodes, slurm = Launch(2, master="h:1"), {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
    assert (
        job_key("a", None, {}, "x") == job_key("a", None, {}, "y") != job_key("a", None, slurm, "y")
    )
    assert job_key(None, two_nodes, {}, "x") == job_key(None, two_nodes, {}, "y")
    assert job_key(None, None, slurm, "x") == job_key(None, None, slurm, "y")
    assert job_key(None, Launch(1), slurm, "x") != job_key(None, Launch(1), slurm, "y")


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([3], "3"),
        ([0, 1, 2, 5, 7], "0-2,5,7"),
        (range(0, 999, 8), "0,8..992"),
        ([n * n for n in range(2, 99)], "4,9,16,25,36,49,64,81 and 89 more"),
    ],
)
def test_rank_lists_stay_short(ranks, text):
    assert rank_list(ranks) == text


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """For hardware: a script for nvidia-smi, and files for the kernel's log and a port."""
    port = tmp_path / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    (tmp_path / "kmsg").touch()
    (tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\ncase $1 in *apps*) echo "00000000:3B:00.0, 77";; *) . {tmp_path}/gpus;; esac'
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "gpus").write_text('echo "00000000:3B:00.0, 3, H100, 100, 650.1, 2"')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(hardware, "INFINIBAND", tmp_path)
    monkeypatch.setattr(hardware, "KERNEL_LOG", tmp_path / "kmsg")
    return tmp_path


def look(watch):
    watch.look(with_gpus=True)
    watch.wait(30)
    watch.read_kernel_log(0)
    return watch.describe(0, [77])


def test_only_faults_since_the_start_are_reported(machine):
    watch = hardware.HardwareWatch()
    before = look(watch)
    assert ([(gpu.name, gpu.pids, gpu.fault) for gpu in before.gpus], before.ports) == (
        [("GPU 3 (H100)", (77,), "")],
        (),
    )
    (machine / "gpus").write_text(
        'echo "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"'
    )
    (machine / "mlx5_0/ports/1/state").write_text("1: DOWN\n")
    (machine / "kmsg").write_text(
        "6,1,1,-;eth0 up\n3,2,1,-;Out of memory: Killed process 77 (python)\n"
    )
    after = look(watch)
    assert [(gpu.pids, gpu.fault) for gpu in after.gpus] == [
        ((77,), "no device handle: Unknown Error")
    ]
    assert ([line.pid for line in after.kernel], after.ports) == ([77], ("mlx5_0/1 is DOWN",))


def test_hung_driver_holds_nobody_up(machine, monkeypatch):
    monkeypatch.setattr(hardware, "DEADLINE_SECONDS", 0.2)
    (machine / "gpus").write_text("exec sleep 600")
    began = time.monotonic()
    assert "the driver may be hung" in look(hardware.HardwareWatch()).unseen[0]
    assert time.monotonic() - began < 30
