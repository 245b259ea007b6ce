"""Webhooks: their formats, their routing and their delivery."""

import json
import re
import socket

import msgspec
import pytest
import records
from hypothesis import given
from hypothesis import strategies as st
from rig import RANKWATCH, SECRET, Server, start_tasks, until
from standardwebhooks import Webhook

from rankwatch.server.alerts.endpoints import parse_endpoint
from rankwatch.server.alerts.formats import FORMATTERS
from rankwatch.server.records import utc_now
from rankwatch.server.storage.outbox import Alert

NASTY = st.lists(
    st.sampled_from(
        [
            "<!channel>",
            "@everyone",
            "```",
            "&",
            "<module>",
            "[a](b)",
            "__init__",
            "é",
            "😀",
            "x" * 40,
        ]
    ),
    max_size=90,
).map("".join)


def simulate(rig, server, name):
    done = rig.call(
        "simulate", "--job", name, "--ranks", "8", "--seconds", "10", "--stall", "3", env=server.env
    )
    assert done.returncode == 0, done.stderr


def payload(kind, text):
    incident = records.incident(
        job_name=text[:200], summary=text[:300], evidence=[text[:600]] * 6, advice=text
    )
    endpoint = parse_endpoint(f"http://127.0.0.1/#format={kind}&key=k")
    return FORMATTERS[kind](Alert("incident.opened", utc_now(), incident), endpoint)


@given(NASTY)
def test_slack_text_stays_text_within_its_limits(text):
    message = payload("slack", text)
    header, *sections, _ = (block["text"]["text"] for block in message["blocks"])
    assert len(header) <= 150
    assert all(0 < len(section) <= 3000 for section in sections[1:2])
    assert all(len(section) <= 3000 and section.count("```") in (0, 2) for section in sections)
    assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)", "".join([message["text"], header, *sections]))


@given(NASTY)
def test_discord_text_stays_text_within_its_limits(text):
    message = payload("discord", text)
    [embed] = message["embeds"]
    sizes = len(embed["title"]), len(embed["description"]), len(embed["fields"][0]["value"])
    assert all(size <= limit for size, limit in zip(sizes, (256, 4096, 1024), strict=True))
    assert (sum(sizes) < 6000, embed["description"].count("```"), message["allowed_mentions"]) == (
        True,
        2,
        {"parse": []},
    )
    assert not re.search(r"(?<!\\)[\[@`]", embed["title"])


@given(NASTY)
def test_teams_and_pagerduty_keep_their_limits(text):
    card = payload("teams", text)
    assert len(msgspec.json.encode(card)) < 28_000
    assert {block["type"] for block in card["attachments"][0]["content"]["body"]} == {
        "RichTextBlock"
    }
    assert len(payload("pagerduty", text)["payload"]["summary"]) <= 1024


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("https://hooks.slack.com/services/x", "slack"),
        ("https://discord.com/api/webhooks/x", "discord"),
        ("https://prod-1.westus.logic.azure.com:443/workflows/x", "teams"),
        ("https://events.pagerduty.com/v2/enqueue#key=k", "pagerduty"),
        ("https://notdiscord.com/x", "standard"),
    ],
)
def test_service_is_known_by_its_host(url, kind):
    assert parse_endpoint(url).format == kind


def test_each_service_gets_the_alert_and_its_resolve_if_its_routing_matches(rig, receiver):
    hooks = [f"{kind}#format={kind}" for kind in ("slack", "discord", "teams")]
    hooks += [
        "pagerduty#format=pagerduty&key=routing&severity=critical",
        "mine#job=llama-*&kind=blocked,crashed&owner=simulator",
    ]
    hooks += ["other-job#job=bert", "other-kind#kind=slow", "other-owner#owner=ana"]
    server = Server(rig, *(f"--webhook={receiver.url}/{hook}" for hook in hooks))
    simulate(rig, server, "llama-8b")
    until(lambda: len(server.get("/deliveries", state="sent")["items"]) == 10)
    assert sorted({path for path, *_ in receiver.requests}) == [
        "/discord?wait=true",
        "/mine",
        "/pagerduty",
        "/slack",
        "/teams",
    ]
    trigger, resolve = receiver.bodies("/pagerduty")
    assert (trigger["event_action"], trigger["payload"]["source"]) == ("trigger", "node-0")
    assert resolve == {
        "routing_key": "routing",
        "dedup_key": trigger["dedup_key"],
        "event_action": "resolve",
    }
    assert "resolved" in receiver.bodies("/slack")[1]["text"]
    verified = [
        Webhook(SECRET).verify(body, headers)
        for path, headers, body, _ in receiver.requests
        if path == "/mine"
    ]
    assert [event["type"] for event in verified] == ["incident.opened", "incident.resolved"]


@pytest.mark.parametrize(
    ("cue", "actions"), [("crash", ["trigger"]), ("hang", ["trigger", "acknowledge"])]
)
def test_page_stays_open_after_a_crash_and_is_acknowledged_with_its_incident(
    rig, receiver, name, cue, actions
):
    server = Server(rig, f"--webhook={receiver.url}/pd#format=pagerduty&key=k", receiver=receiver)
    (rig.folder / cue).touch()
    start_tasks(rig, server, name, "hangs.py on_cue")
    incident = server.alert(name, "resolved" if cue == "crash" else "opened")
    server.http.post(f"/api/v1/incidents/{incident['id']}/acknowledge").raise_for_status()
    until(lambda: not server.get("/deliveries", state="pending")["items"])
    assert [event["event_action"] for event in receiver.bodies("/pd")] == actions


def test_retry_survives_a_restart_and_keeps_its_id(rig, receiver):
    receiver.script = [503]
    server = Server(rig, receiver=receiver)
    rig.start(
        [RANKWATCH, "simulate", "--ranks", "8", "--seconds", "10", "--stall", "3"], server.env
    )
    until(
        lambda: (
            server.http.get("/healthz").json()["failing_deliveries"] or len(receiver.requests) > 1
        )
    )
    server.kill()
    server.start()
    until(lambda: server.get("/deliveries", state="sent")["items"])
    first, second = receiver.requests[:2]
    assert (first[1]["webhook-id"], first[2]) == (second[1]["webhook-id"], second[2])


def test_refusal_is_final_and_shown_without_the_url_and_a_slow_receiver_delays_no_other(
    rig, receiver
):
    receiver.script = [404]
    with socket.create_server(("127.0.0.1", 0)) as mute:
        slow = f"http://127.0.0.1:{mute.getsockname()[1]}/hunter2"
        server = Server(rig, "--webhook", slow, "--webhook", f"{receiver.url}/hunter2")
        simulate(rig, server, "job")
        [failed] = until(lambda: server.get("/deliveries", state="failed")["items"])
    assert (failed["outcome"], failed["tries"]) == ("HTTP 404", 1)
    pages = [server.http.get(path).text for path in ("/", f"/incidents/{failed['incident_id']}")]
    assert all("HTTP 404" in page for page in pages)
    assert "hunter2" not in "".join([*pages, json.dumps(server.get("/deliveries")), rig.output()])
