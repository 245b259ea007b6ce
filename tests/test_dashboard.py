"""The dashboard in real Chromium, against a real hanging job."""

import json
import re
import shutil

import pytest
from axe_playwright_python.sync_playwright import Axe
from conftest import require
from playwright.sync_api import expect, sync_playwright
from rig import RANKWATCH, Server, line_of, start_tasks

from rankwatch.wire.passes import login_link

CULPRIT = line_of("hangs.py", "culprit", "on_cue")[0]
QUIET = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic "
    "--no-proxy-server"
)
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=require(shutil.which("chromium"), "Chromium"), args=QUIET.split()
        )
        page = browser.new_context(permissions=["clipboard-read"]).new_page()
        page.errors = []
        page.on(
            "console",
            lambda message: (
                message.type in ("error", "warning") and page.errors.append(message.text)
            ),
        )
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        yield page
        browser.close()


def assert_sound(page):
    """No console error, no serious axe finding in either theme, no sideways scroll on a phone."""
    assert page.errors == []
    for scheme, width in ("dark", 375), ("light", 1280):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        found = Axe().run(page, options={"preload": False}).response["violations"]
        serious = [
            (each["id"], each["nodes"][0]["html"])
            for each in found
            if each["impact"] in ("serious", "critical")
        ]
        assert serious == [], page.url
        assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url


def next_update(page):
    for _ in range(2):
        with page.expect_response(lambda response: "hx-request" in response.request.headers):
            pass


def test_from_an_empty_server_to_a_handled_incident(rig, receiver, page):
    server, name = Server(rig, receiver=receiver), "<img src=x onerror=alert(1)>"
    page.goto(f"{server.url}/login")
    assert_sound(page)
    page.keyboard.type(f"{server.token}\n")
    page.get_by_role("button", name="Copy the command").click()
    assert page.evaluate("navigator.clipboard.readText()").startswith(
        f"rankwatch run --server {server.url} --"
    )
    assert_sound(page)

    start_tasks(rig, server, name, "hangs.py on_cue")
    expect(page.locator("#jobs .badge")).to_have_text("running")
    rig.call("run", "--job", "newer", "true", env=server.env)
    page.get_by_role("link", name=name).click()
    expect(page.locator("#r1")).to_contain_text(re.compile(r"advancing\s*#\d+ of group default"))
    expect(page.get_by_role("img", name="Ops a second")).to_be_visible()
    assert_sound(page)

    (rig.folder / "hang").touch()
    expect(page.locator("#verdict")).to_contain_text(f"rank 1 on node-1 is blocked at {CULPRIT}")
    expect(page.locator("#r0")).to_contain_text("all_reduce #")
    assert_sound(page)
    page.locator(".map .culprit").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Rank 1")
    assert_sound(page)
    page.locator("#node summary").click()
    scroll = page.evaluate("scrollY")
    next_update(page)
    assert (page.locator("#node[open]").count(), page.evaluate("scrollY")) == (1, scroll)
    page.get_by_role("button", name="Stacks now").click()
    expect(page.locator("main")).to_contain_text("1 of 1 answered")
    expect(page.locator(".frame.own").last).to_contain_text(CULPRIT)
    assert_sound(page)

    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("#jobs li").first).to_contain_text(re.compile("stalled.*is blocked", re.S))
    assert_sound(page)
    page.keyboard.press("/")
    page.keyboard.type("newer\n")
    expect(page.locator("#jobs li")).to_have_count(1)
    for section in "Nodes", "Incidents":
        page.get_by_role("link", name=section).click()
        expect(page.locator("main")).to_contain_text("node-1")
        assert_sound(page)

    page.goto(server.alert(name)["url"])
    expect(page.locator(".waits li")).to_have_count(2)
    expect(page.locator("#alerts")).to_contain_text("sent")
    assert_sound(page)
    page.get_by_role("heading", level=1).select_text()
    page.wait_for_timeout(2500)
    assert CULPRIT in page.evaluate("getSelection().toString()")
    page.get_by_role("button", name="Copy as text").click()
    assert (
        page.evaluate("navigator.clipboard.readText()").strip()
        in rig.call("status", env=server.env).stdout.decode()
    )
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert json.loads(rig.call("explain", "--json", download.value.path()).stdout)["culprits"] == [
        1
    ]
    for button, outcome in (
        ("Acknowledge", "Acknowledged by admin"),
        ("Snooze 1 h", "snoozed"),
        ("This was expected", "Resolved: it was marked"),
    ):
        page.get_by_role("button", name=button).click()
        expect(page.locator("#timeline")).to_contain_text(outcome)
    assert server.alert(name, "resolved")["expected"]
    assert_sound(page)

    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("#jobs .badge").first).to_have_text("waiting")
    server.kill()
    expect(page.locator("#stale")).to_contain_text("Not updated since")
    expect(page.locator("#jobs")).to_contain_text(name)
    server.start()
    expect(page.locator("#stale")).to_be_hidden()


def test_large_job_zooms_from_blocks_to_the_culprit(rig, server, name, page):
    rig.start(
        [RANKWATCH, "simulate", "--job", name, "--ranks", 2048, "--seconds", 24, "--stall", 1234],
        server.env,
    )
    page.goto(login_link(server.url, server.token, f"/jobs/{server.job(name)['id']}"))
    expect(page.locator(".blocks .culprit")).to_have_count(1)
    assert len(server.http.get(page.url, headers={"hx-request": "true"}).content) < 100_000
    assert_sound(page)
    page.locator(".blocks .culprit").click()
    expect(page.locator(".map .culprit")).to_have_text("1234")
    page.get_by_role("link", name="Open the incident").click()
    page.get_by_role("link", name="All stacks, merged").click()
    expect(page.locator(".branch > summary").first).to_have_text("rank 1234")
    assert_sound(page)
