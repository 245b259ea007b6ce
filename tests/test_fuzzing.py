"""No input crashes the API, the wire or the readers. TEST_PROFILE=long runs many more."""

import contextlib
import io
import json
import os
import pickle
import random
import sys
from pathlib import Path

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from logs import ALL_LINES
from rig import Server
from test_explain import entry

from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.postmortem.dump_files import read_trace
from rankwatch.postmortem.log_facts import LogFacts, read_log
from rankwatch.postmortem.log_story import add_log
from rankwatch.postmortem.sketch import NOW, Sketch
from rankwatch.postmortem.sources import UnreadableError
from rankwatch.postmortem.traces import add_traces
from rankwatch.server import findings
from rankwatch.server.picture import Picture
from rankwatch.simulation.actors import nodes_of
from rankwatch.simulation.faults import FAULTS, random_fault
from rankwatch.simulation.plan import Plan
from rankwatch.simulation.timeline import Timeline
from rankwatch.wire import messages
from rankwatch.wire.messages import Hello, Report, Settings, WireError

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    99,
    2**40,
    -0.5,
    1e300,
    float("nan"),
    float("inf"),
    "",
    "x",
    "\x00\x1b[0m",
    [],
    {},
]


def damage(value, rng):
    """Replace one part, somewhere inside, by an odd value."""
    if isinstance(value, dict | list | tuple) and value and rng.random() < 0.93:
        copy = dict(value) if isinstance(value, dict) else list(value)
        key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = damage(copy[key], rng)
        return copy
    alike = [odd for odd in ODD_VALUES if type(odd) is type(value)]
    return rng.choice(alike if alike and rng.random() < 0.8 else ODD_VALUES)


@given(st.binary())
def test_any_bytes_are_a_message_or_a_wire_error(data):
    for prefix in b"", b"m", b"z":
        with contextlib.suppress(WireError):
            assert isinstance(messages.UPWARD.decode(prefix + data), Hello | Report)


@given(st.integers(), st.sampled_from(FAULTS))
def test_report_that_decodes_can_be_diagnosed(seed, fault_name):
    rng, plan = random.Random(seed), Plan(pp=2, dp=2, per_node=2)
    picture = Picture(0)
    for node in nodes_of(Timeline(plan, random_fault(rng, plan, fault_name, 5), rng), rng):
        agent = picture.join(Hello(node.name, "job", "", node.name, settings=Settings(5, 8)), 0)
        plain = msgspec.to_builtins(messages.share_stacks(node.report(20) or Report()))
        for _ in range(rng.randrange(4)):
            plain = damage(plain, rng)
        with contextlib.suppress(WireError):
            picture.take(agent, messages.UPWARD.decode(b"m" + msgspec.msgpack.encode(plain)), 20)
    seen = picture.snapshot()
    assessment = diagnose(seen, 20)
    table = findings.ranks_of(seen, assessment, (), 20)
    assert [table.record(row).rank for row in table.rows] == sorted(seen.ranks)
    if assessment.verdict:
        assert findings.incident_of(assessment.verdict, seen, "job").summary.isprintable()


def assert_can_be_judged(sketch):
    verdict = diagnose(sketch.snapshot(), NOW).verdict
    assert verdict is None or len("\n".join([verdict.summary, *verdict.evidence])) <= 4000


@given(
    st.lists(
        st.tuples(st.sampled_from(ALL_LINES), st.integers(0, 400), st.binary(max_size=4)),
        max_size=20,
    )
)
def test_any_log_can_be_judged(pieces):
    log = b"\n".join(
        line.encode()[:cut] + noise + line.encode()[cut + len(noise) :]
        for line, cut, noise in pieces
    )
    facts, sketch = LogFacts(), Sketch()
    read_log(facts, io.BufferedReader(io.BytesIO(log)))
    add_log(sketch, facts)
    assert_can_be_judged(sketch)


@given(st.integers())
def test_any_dump_is_read_or_named_as_damaged(seed):
    rng, traces, sketch = random.Random(seed), [], Sketch()
    for rank in range(3):
        entries = [
            entry(1),
            entry(2, done=rank == 1),
            entry(2, "send 0->1", done=False, is_p2p=True),
        ]
        status = {"0": {"last_completed_collective": 1}}
        dump = damage(
            {"entries": entries, "pg_config": {"0": {"ranks": "[0, 1, 2]"}}, "pg_status": status},
            rng,
        )
        data = pickle.dumps(dump)
        data = data[: rng.randrange(len(data))] if rng.random() < 0.1 else data
        with contextlib.suppress(UnreadableError):
            traces.append(
                read_trace(
                    Path(f"trace_{rank}"), io.BufferedReader(io.BytesIO(data)), is_pickle=True
                )
            )
    if traces:
        add_traces(sketch, traces)
    assert_can_be_judged(sketch)


def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(rig):
    server = Server(rig)
    rig.call("simulate", "--ranks", "16", "--seconds", "8", "--stall", "3", env=server.env)
    known = {
        "job_id": server.job("simulated")["id"],
        "incident_id": server.incidents("simulated")[0]["id"],
    }
    examples = "200" if os.environ.get("TEST_PROFILE") == "long" else "15"
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,"
        "response_schema_conformance"
    )
    for parameters in {}, known:
        (rig.folder / "schemathesis.toml").write_text(
            "[parameters]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in parameters.items())
        )
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--url",
            server.url,
        ]
        command += [
            "-H",
            f"Authorization: Bearer {server.token}",
            "--seed",
            "1",
            "-n",
            examples,
            "--checks",
            checks,
            "--phases",
            "fuzzing",
        ]
        assert rig.start(command).wait(1500) == 0, rig.output()[-5000:]
    assert "Traceback" not in rig.output()
