"""The REST API and the commands that read it, against a real hanging job."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import require
from rig import Receiver, Rig, Server, line_of, start_tasks, until

CULPRIT = line_of("hangs.py", "culprit", "blocked")[0]


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    with (
        contextlib.closing(Rig(tmp_path_factory.mktemp("api"))) as rig,
        contextlib.closing(Receiver()) as receiver,
    ):
        server = Server(rig, receiver=receiver)
        for number in range(3):
            rig.call("run", "--job", f"done-{number}", "true", env=server.env)
        start_tasks(rig, server, 'hung "50%"', "hangs.py blocked")
        server.incident = server.alert('hung "50%"')
        server.path = f"/jobs/{server.incident['job_id']}"
        yield server
        assert "Traceback" not in rig.output(), rig.output()[-4000:]


def test_jobs_are_paged_newest_first(hung):
    first = hung.get("/jobs", limit=3)
    second = hung.get("/jobs", limit=3, cursor=first["next_cursor"])
    assert [job["name"] for job in first["items"] + second["items"]] == [
        'hung "50%"',
        "done-2",
        "done-1",
        "done-0",
    ]
    assert second["next_cursor"] is None


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ({"state": "stalled"}, 1),
        ({"search": "%"}, 1),
        ({"search": "node-1"}, 1),
        ({"name": "done-1"}, 1),
        ({"owner": "nobody at all"}, 0),
    ],
)
def test_jobs_are_filtered(hung, query, count):
    assert len(hung.get("/jobs", **query)["items"]) == count


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ({"node": "node-1"}, 1),
        ({"node": "node-0"}, 0),
        ({"kind": "blocked"}, 1),
        ({"kind": "slow"}, 0),
        ({"open": False}, 0),
    ],
)
def test_incidents_are_filtered(hung, query, count):
    assert len(hung.get("/incidents", **query)["items"]) == count


def test_ranks_show_their_last_op(hung):
    waiter, culprit = hung.get(f"{hung.path}/ranks")["items"]
    assert (waiter["state"], waiter["op"]) == ("waiting", "all_reduce #11 of group default")
    assert (culprit["state"], culprit["culprit"], culprit["op"]) == (
        "idle",
        True,
        "after all_reduce #10 of group default",
    )
    assert hung.get(f"{hung.path}/ranks", limit=1)["next_cursor"] == "1"
    assert "opening shard seventeen" in hung.get(f"{hung.path}/ranks/1")["output"]


def test_groups_nodes_attempts_and_history(hung):
    [group] = hung.get(f"{hung.path}/groups")["items"]
    assert [(bucket["seq"], bucket["ranks"]) for bucket in group["buckets"]] == [
        (10, "1"),
        (11, "0"),
    ]
    assert [
        node["facts"]["GLOO_SOCKET_IFNAME"] for node in hung.get(f"{hung.path}/nodes")["items"]
    ] == ["lo", "lo"]
    assert len(hung.get(f"{hung.path}/attempts")["items"]) == 1
    latest = until(
        lambda: [
            s for s in hung.get(f"{hung.path}/history", rank=1)["items"] if s["most_ops"] == 11
        ]
    )[0]
    assert (latest["least_ops"], latest["ops"]) == (10, 10)
    assert [(node["name"], node["incidents"]) for node in hung.get("/nodes")["items"]] == [
        ("node-1", 1)
    ]


def test_dump_on_demand_is_stored(hung):
    answer = hung.http.post(f"/api/v1{hung.path}/dumps", params={"rank": 1})
    dump = answer.json()
    assert (answer.status_code, dump["asked"], dump["answered"]) == (201, 1, 1)
    assert dump["stacks"][0]["frames"][0]["function"] == "blocked"
    assert hung.http.get(answer.headers["location"]).json() == dump
    assert dump["id"] in [each["id"] for each in hung.get(f"{hung.path}/dumps")["items"]]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/jobs/nosuch", 404),
        ("/jobs?limit=secret", 422),
        ("/incidents?kind=secret", 422),
        ("/nowhere", 404),
    ],
)
def test_errors_are_problem_details_that_echo_nothing(hung, path, status):
    answer = hung.http.get(f"/api/v1{path}")
    assert (answer.status_code, answer.headers["content-type"]) == (
        status,
        "application/problem+json",
    )
    assert answer.json()["status"] == status
    assert "secret" not in answer.text


def test_metrics_satisfy_prometheus(hung):
    text = hung.http.get("/metrics").text
    assert 'rankwatch_job_hung{training_job="hung \\"50%\\""} 1' in text
    promtool = require(shutil.which("promtool"), "Prometheus")
    subprocess.run([promtool, "check", "metrics"], input=text.encode(), check=True)
    subprocess.run(
        [promtool, "check", "rules", Path(__file__).parents[1] / "deploy/prometheus-rules.yml"],
        check=True,
    )


def test_status_and_stacks_give_the_same_answers(hung):
    status = hung.rig.call("status", env=hung.env)
    assert (status.returncode, b"\x1b" in status.stdout) == (1, False)
    assert hung.incident["summary"].encode() in status.stdout
    assert (
        json.loads(hung.rig.call("status", "--json", env=hung.env).stdout)["incidents"][0]["id"]
        == hung.incident["id"]
    )
    assert hung.rig.call("status", "done-1", env=hung.env).returncode == 0
    assert CULPRIT.encode() in hung.rig.call("stacks", env=hung.env).stdout
    assert json.loads(hung.rig.call("stacks", "--json", env=hung.env).stdout)["answered"] == 2


def test_watch_keeps_printing(hung):
    watch = hung.rig.start(
        [Path(sys.executable).with_name("rankwatch"), "status", "--watch", "--json"],
        hung.env,
        stdout=subprocess.PIPE,
    )
    assert [len(json.loads(watch.stdout.readline())["jobs"]) for _ in range(2)] == [4, 4]
    watch.kill()


def test_downloaded_incident_is_read_by_explain(hung):
    saved = hung.http.get(f"/api/v1/incidents/{hung.incident['id']}/file").content
    assert json.loads(hung.rig.call("explain", "--json", "-", stdin=saved).stdout) == hung.get(
        f"/incidents/{hung.incident['id']}"
    )


def test_doctor_checks_the_node_and_sends_a_test_alert(hung):
    done = hung.rig.call("doctor", "--json", "--python", sys.executable, env=hung.env)
    assert {check["name"]: check["result"] for check in json.loads(done.stdout)} == dict.fromkeys(
        ["server", "token", "alert", "python", "torch", "probe", "ptrace"], "ok"
    )
    assert hung.receiver.alerts("rankwatch test")
    failed = hung.rig.call(
        "doctor", "--json", "--python", "/no/python", env=hung.env | {"RANKWATCH_TOKEN": "wrong"}
    )
    assert failed.returncode == 1
    assert [
        check["name"]
        for check in json.loads(failed.stdout)
        if check["result"] == "fail" and check["fix"]
    ] == ["token", "python"]
