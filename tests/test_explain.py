"""`rankwatch explain`, on logs and on Flight Recorder dumps."""

import gzip
import json
import os
import pickle
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
from logs import CASES, STEPS, timeout
from rig import start_tasks, text_of

from rankwatch.diagnosis import known_messages
from rankwatch.postmortem import scanning
from rankwatch.postmortem.explanation import explain

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(
    not (SHARED / "nccl-dumps").is_dir(), reason="the real dumps and logs are not here"
)


def judge(*paths, warnings=None):
    warn = pytest.fail if warnings is None else warnings.append
    incident = explain([Path(path) for path in paths], warn)
    return incident and msgspec.to_builtins(incident)


DISGUISES = {
    "clean": lambda log: log,
    "crlf": lambda log: log.replace(b"\n", b"\r\n"),
    "colour": lambda log: re.sub(rb"(\w+)", b"\x1b[1;31m\\1\x1b[0m", log),
    "progress_bar": lambda log: re.sub(
        rb"(?m)^(?=\[rank\d)", b"\r 50%|\xe2\x96\x88| 5/10 [00:01<00:01, 5it/s]", log
    ),
    "launcher_prefix": lambda log: re.sub(rb"(?m)^", b"2027-01-02T10:00:00.1Z stderr F ", log),
    "stray_bytes": lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\xff\x00\n\x80"),
    "web_page": lambda log: log.replace(b" ", "\N{NO-BREAK SPACE}".encode()),
    "gzip": gzip.compress,
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("case", CASES)
def test_log(tmp_path, case, disguise):
    log, wanted = CASES[case]
    (tmp_path / "log").write_bytes(DISGUISES[disguise](log.encode()))
    incident = judge(tmp_path / "log")
    assert (incident and (incident["kind"], incident["culprits"])) == (wanted and wanted[:2]), (
        incident
    )
    assert not wanted or wanted[2] in text_of(incident)


def test_message_is_found_across_any_chunk_boundary_and_in_one_long_line(tmp_path, monkeypatch):
    log = (STEPS * 20 + CASES["ops_differ"][0] + STEPS * 20).replace("\n", " ").encode()
    (tmp_path / "log").write_bytes(DISGUISES["colour"](log))
    for size in 997, 65_537, 70_001:
        monkeypatch.setattr(scanning, "CHUNK_BYTES", size)
        assert judge(tmp_path)["culprits"] == [0]


def test_folder_of_logs_and_stdin(rig):
    (rig.folder / "logs").mkdir()
    for rank in 0, 1:
        (rig.folder / f"logs/{rank}.log").write_text(timeout(rank, 5))
    done = rig.call("explain", "--json", "logs", "-", stdin=timeout(2, 5, "BROADCAST").encode())
    assert (done.returncode, json.loads(done.stdout)["culprits"]) == (1, [2])
    healthy = rig.call("explain", "--json", "-", stdin=STEPS.encode())
    assert (healthy.returncode, healthy.stdout) == (0, b"null\n")


SAMPLES = [
    "Failed to initialize RSMI device mutex after 5 seconds",
    "Unable to determine the device handle for GPU0000:03:00.0",
    "RuntimeError: CUDA error: an illegal memory access was encountered",
    "NVRM: Xid (PCI:0000:9b:00): 119, pid=40",
    "torch.OutOfMemoryError: CUDA out of memory.",
    "error: Detected 1 oom_kill event in StepId=1.0",
    "DataLoader worker (pid 4) is killed by signal: Bus error",
    "OSError: [Errno 122] Disk quota exceeded",
    "OSError: [Errno 116] Stale file handle",
    "NCCL WARN NET/IB : Got async event : port error",
    "NCCL WARN NET/IB : Got completion from peer 10.0.0.2<4> with error 12, opcode 0",
    "NCCL WARN Duplicate GPU detected : rank 0 and rank 1",
    "NCCL INFO socketPollConnect: connect to 10.0.0.2<5> returned Connection refused",
    "[c10d] The IPv4 network addresses of (head, 1) cannot be retrieved",
    "The server socket has failed to listen on any local network address.",
    "op.preamble.length <= op.nbytes. 8 vs 4",
]


def test_every_cause_in_the_table_has_a_sample_that_a_cue_finds():
    causes = [known for known in known_messages.TABLE if known.role in ("cause", "mismatch")]
    assert [known_messages.recognise(sample) for sample in SAMPLES] == causes
    assert [s for s in SAMPLES if not any(cue in s for cue in known_messages.CUES)] == []


def entry(seq, op="all_reduce", done=True, **more):
    return {
        "record_id": seq,
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "profiling_name": f"nccl:{op}",
        "input_sizes": [[8]],
        "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "frames": [{"name": "step", "filename": "/job/train.py", "line": 10 + seq}],
    } | more


def oldest_schema(entries):
    kept = ("pg_id", "profiling_name", "input_sizes", "state", "frames")
    return pickle.dumps(
        [
            {key: each[key] for key in kept} | {"seq_id": each["collective_seq_id"]}
            for each in entries
        ],
        2,
    )


def current_schema(entries):
    return {
        "version": "2.10",
        "pg_config": {"0": {"desc": "default_pg", "ranks": "[0, 1, 2, 3]"}},
        "entries": entries,
    }


SCHEMAS = {
    "list": oldest_schema,
    "1.x": lambda entries: pickle.dumps(
        {"version": "1.5", "entries": pickle.loads(oldest_schema(entries))}
    ),
    "pickle": lambda entries: pickle.dumps(current_schema(entries)),
    "json": lambda entries: json.dumps(current_schema(entries), indent=1).encode(),
    "gzip": lambda entries: gzip.compress(pickle.dumps(current_schema(entries))),
}


def write_dumps(folder, schema="pickle", ranks=range(4)):
    for rank in ranks:
        (folder / f"trace_{rank}").write_bytes(
            SCHEMAS[schema]([entry(1), entry(2, done=False)][: 1 if rank == 2 else 2])
        )


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_schema(tmp_path, schema):
    write_dumps(tmp_path, schema)
    incident = judge(tmp_path)
    assert (incident["kind"], incident["culprits"], incident["waiting"]) == (
        "blocked",
        [2],
        [0, 1, 3],
    )
    assert "train.py:11" in text_of(incident)


@pytest.mark.parametrize(
    ("ranks", "kind", "culprits"),
    [((0, 2), "blocked", [2]), ((0, 1, 3), "unexplained", [2]), ((0,), "unexplained", [])],
)
def test_some_ranks_missing(tmp_path, ranks, kind, culprits):
    write_dumps(tmp_path, ranks=ranks)
    incident = judge(tmp_path)
    assert (incident["kind"], incident["culprits"]) == (kind, culprits)


def test_dumps_of_a_healthy_job_show_no_fault(tmp_path):
    for rank in range(4):
        (tmp_path / f"trace_{rank}").write_bytes(SCHEMAS["pickle"]([entry(1), entry(2)]))
    assert judge(tmp_path) is None


def test_damaged_and_dangerous_files_are_named_and_skipped(tmp_path):
    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_dumps(tmp_path, ranks=(0, 2))
    (tmp_path / "trace_1").write_bytes(pickle.dumps(Bomb()))
    (tmp_path / "trace_3").write_bytes(SCHEMAS["pickle"]([entry(1)])[:-20])
    (tmp_path / "wide.log").write_text("text", "utf-16")
    warnings = []
    assert judge(tmp_path, warnings=warnings)["culprits"] == [2]
    assert not (tmp_path / "ran").exists()
    assert re.fullmatch(
        r".*wide.log: it is UTF-16.*trace_1: it names posix.mkdir.*trace_3: it is damaged.*",
        " ".join(warnings),
    )


def test_dumps_that_real_gloo_ranks_wrote_after_a_timeout(rig):
    tasks = start_tasks(rig, None, "", "hangs.py dumps_after_timeout", 3, wrap=False)
    assert [task.wait(90) for task in tasks] == [0, 0, 0], rig.output()
    assert judge(*rig.folder.glob("trace_*"))["culprits"] == [1]


@needs_shared
@pytest.mark.parametrize(
    ("case", "culprits"),
    [
        ("gpu_error_1st", [12, 14]),
        ("gpu_error_2nd", [9, 14]),
        ("lock_gil_1st", [9, 14]),
        ("lock_gil_2nd", [10, 15]),
    ],
)
def test_real_nccl_hangs(case, culprits):
    incident = judge(*(SHARED / "nccl-dumps" / case).glob("_dump_*"))
    assert (incident["kind"], incident["culprits"]) == (
        "device" if "gpu" in case else "blocked",
        culprits,
    )


@needs_shared
def test_real_logs():
    for name, wanted in tomllib.loads((SHARED / "logs/expected.toml").read_text()).items():
        incident = judge(SHARED / f"logs/{name}.log")
        assert not set(wanted.pop("innocent", ())) & set(incident["culprits"])
        assert all(
            re.search(pattern, text_of(incident), re.I) for pattern in wanted.pop("says", ())
        )
        assert wanted.items() <= incident.items()
