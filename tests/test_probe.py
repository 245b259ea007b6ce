"""The probe must not harm a job, and must read NCCL's recorder as its source says it is written."""

import json
import os
import pickle
import subprocess
import sys
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import JOB_PYTHON, JOBS, PATIENCE_SECONDS, RANKWATCH, until
from test_explain import entry

from rankwatch.agent.probe_folder import ProbeFolder
from rankwatch.agent.probe_link import ProbeLink, Reading
from rankwatch.probe import recorder
from rankwatch.probe.entries import ops_of
from rankwatch.probe.groups import runs_of
from rankwatch.probe.line import ASK_OPS
from rankwatch.wire.observations import ranks_in

SHORT_JOBS = [
    "ends",
    "raises",
    "exits",
    "forks",
    "forks_from_a_thread",
    "loads",
    "compiles",
    "starts_again",
    "frees_its_tensors",
]


@pytest.mark.parametrize("program", SHORT_JOBS)
def test_short_job_is_as_it_is_bare_and_leaves_nothing_behind(rig, server, program):
    """TEST_ROUNDS repeats it."""
    bare = rig.call(JOBS / "short.py", program, program=JOB_PYTHON)
    before = set(rig.folder.iterdir())
    for _ in range(int(os.environ.get("TEST_ROUNDS", 1))):
        watched = rig.call("run", JOB_PYTHON, JOBS / "short.py", program, env=server.env)
        assert (watched.returncode, watched.stdout, watched.stderr) == (
            bare.returncode,
            bare.stdout,
            bare.stderr,
        )
    assert bare.stdout.startswith(b"sum 8")
    until(lambda: not rig.living())
    assert set(rig.folder.iterdir()) == before


def test_job_that_advances_at_its_usual_pace_is_never_asked_for_entries(rig, server):
    done = rig.call("run", sys.executable, JOBS / "short.py", "counts_dumps", env=server.env)
    assert done.stdout.splitlines()[1:] == [b"steady: 0", b"paused: True"], done


def test_request_for_entries_that_finds_the_rank_advancing_gets_none(rig):
    folder = ProbeFolder(rig.folder / "probe")
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    rig.start(
        [sys.executable, JOBS / "hangs.py", "on_cue"], alone | {"PYTHONPATH": str(folder.path)}
    )
    folder.listener.settimeout(PATIENCE_SECONDS)
    link = ProbeLink(folder.listener.accept()[0])

    def declined():
        link.ask(ASK_OPS)
        readings = [each for each in link.receive() if isinstance(each, Reading)]
        return link.identity and link.identity.groups and [r for r in readings if r.asked == "t"]

    with folder.listener, link.socket:
        assert until(declined)[0].finished == ()


def test_probe_is_loaded_only_with_torch(rig, server):
    script = (
        "import os, sys; print(len(os.listdir('/proc/self/task')), '_rankwatch_probe' in "
        "sys.modules)"
    )
    assert (
        subprocess.check_output(
            [RANKWATCH, "run", sys.executable, "-c", script], env=rig.environment | server.env
        )
        == b"1 False\n"
    )


@given(st.lists(st.integers(0, 40), unique=True))
def test_runs_keep_every_rank_in_order(ranks):
    assert ranks_in(tuple(runs_of(ranks))) == ranks


def pending_in(*entries):
    return [
        (op["name"], op["seq"], op.get("peer"), op["order"])
        for op in ops_of(entries, "g", [4, 5, 6], 0, 4)[0]
    ]


def batch(done):
    members = [
        entry(3, name, False, p2p_seq_id=1, is_p2p=True, record_id=7 + n)
        for n, name in enumerate(["send 1->2", "recv 1<-0"])
    ]
    return [*members, entry(3, "coalesced", done, p2p_seq_id=1, is_p2p=False, record_id=9)]


def test_members_of_a_finished_batch_are_not_pending():
    assert pending_in(*batch(done=True), entry(4, "all_reduce_barrier", False)) == [
        ("barrier", 4, None, 4)
    ]


def test_unfinished_batch_waits_for_all_its_peers_by_their_global_ranks():
    assert pending_in(*batch(done=False)) == [("send", 0, 6, 9), ("recv", 0, 4, 9)]


def test_coalesced_collective_is_judged_by_its_closing_entry():
    closing = entry(3, "allreduce_coalesced", False, record_id=9)
    assert pending_in(entry(3, done=False), closing) == [("allreduce_coalesced", 3, None, 9)]


class FakeGroup:
    """No GPU is at hand, so these tests stand in for the bindings of a CUDA build."""

    def __init__(self, backend):
        self.id, self.name, self.backend, self.ranks = backend, "0", backend, [0, 1]

    def count(self):
        return 2


def cuda_build(calls, version="2.13.0", hip=None):
    def dumps(name, backend):
        def status(*arguments):
            calls.append((name, *arguments))
            counts = {"last_completed_collective": "1", "last_enqueued_collective": "2"}
            return json.dumps({"pg_status": {"0": counts}}, separators=(",", ":")).encode()

        first, second = {"nccl": (10, 40), "gloo": (20, 30)}[backend]
        entries = [
            entry(1, time_created_ns=first),
            entry(2, done=False, profiling_name=f"{backend}:broadcast", time_created_ns=second),
        ]
        return {name: lambda *_: pickle.dumps({"entries": entries}), f"{name}_json": status}

    native = types.SimpleNamespace(
        **dumps("_dump_nccl_trace", "nccl"), **dumps("_dump_fr_trace", "gloo")
    )
    return types.SimpleNamespace(
        _C=types.SimpleNamespace(_distributed_c10d=native),
        version=types.SimpleNamespace(__version__=version, hip=hip),
    )


def test_both_buffers_are_read_and_polled_without_entries():
    calls = []
    reader = recorder.Recorder(cuda_build(calls), [FakeGroup("nccl"), FakeGroup("gloo")])
    assert reader.status() == [(b"1", b"2")] * 2
    assert calls == [("_dump_nccl_trace", False, False), ("_dump_fr_trace", False, False)]
    pending, finished = reader.read(with_stacks=False)
    assert [(op["group"], op["order"]) for op in finished + pending] == [
        ("nccl", 0),
        ("gloo", 1),
        ("gloo", 2),
        ("nccl", 3),
    ]


def test_nccls_buffer_is_not_polled_on_rocm_nor_read_under_blocking_wait(monkeypatch):
    assert recorder.Recorder(cuda_build([], hip="6.2"), [FakeGroup("nccl")]).status() == []
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    assert recorder.Recorder(cuda_build([]), [FakeGroup("nccl")]).recorded() == []


@pytest.mark.parametrize(
    ("version", "given", "wanted"),
    [
        ("2.4.1", {}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}),
        ("2.9.0", {}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.9.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}),
        ("2.13.0", {}, {}),
    ],
)
def test_recorder_is_switched_on_unless_the_user_chose(monkeypatch, version, given, wanted):
    torch = cuda_build([], version)
    if version == "2.4.1":
        del torch._C._distributed_c10d._dump_fr_trace
    monkeypatch.setattr(os, "environ", dict(given))
    recorder.switch_on(torch)
    assert os.environ == wanted
