"""`run` with no --server, and `serve` with no options."""

import os
import re

import httpx
from rig import JOBS, RANKWATCH, free_port, run_command, torchrun, until


def links(rig):
    return re.findall(r"dashboard: (\S+)", rig.output())


def test_two_runs_share_a_server_and_their_history_stays(rig):
    hung = rig.start([*run_command("hung"), *torchrun(2), JOBS / "hangs.py", "blocked"])
    waiting = rig.start([*run_command("waiting"), "cat"])
    until(
        lambda: "hung is stalled: rank 1" in rig.output() and len(links(rig)) == 2,
        explain=rig.output,
    )
    hung.terminate()
    hung.wait(60)
    with httpx.Client(follow_redirects=True, trust_env=False) as browser:
        assert {"hung", "waiting"} == {
            re.search(r"<h1>(\w+)", browser.get(link).text)[1] for link in links(rig)
        }
    waiting.communicate(timeout=60)
    until(lambda: not rig.living())
    port = free_port()
    rig.start([RANKWATCH, "serve", "--port", port])
    assert until(lambda: links(rig)[2:]) == [f"http://127.0.0.1:{port}/"]
    status = rig.call("status").stdout.decode()
    assert re.search(r"failed +hung .* rank 1 on node-0 is blocked", status), status
    assert re.search(r"finished +waiting", status)


def test_link_in_a_jobs_log_shows_that_job_alone(rig):
    rig.start([*run_command("other"), "cat"])
    [other] = until(lambda: links(rig))
    rig.start([*run_command("hung"), *torchrun(2), JOBS / "hangs.py", "blocked"])
    [url] = until(lambda: re.findall(r"http\S+/incidents/\w+(?=\n)", rig.output()))
    own, root = links(rig)[1], other.partition("/login")[0]
    with httpx.Client(base_url=root, follow_redirects=True, trust_env=False) as browser:
        assert "<h1>other" in browser.get(other).text
        api = url.replace("/incidents/", "/api/v1/incidents/")
        closed = ["/", "/nodes", "/metrics", "/api/v1/jobs", own.partition("next=")[2], url, api]
        assert {browser.get(path).status_code for path in closed} == {401}
        job = browser.get(own).url.path
        dump = f"/dumps/{browser.get(api).json()['dump_id']}"
        shown = [job, f"{job}/ranks/1", url, dump, other.partition("next=")[2]]
        assert {browser.get(path).status_code for path in shown} == {200}
        assert browser.post(f"{api}/expected", headers={"origin": root}).status_code == 403


def test_link_on_a_terminal_logs_the_admin_in(rig):
    master, slave = os.openpty()
    rig.start([*run_command("job"), "cat"], stderr=slave)
    os.close(slave)
    with open(master) as terminal, httpx.Client(follow_redirects=True, trust_env=False) as browser:
        page = browser.get(terminal.readline().split()[-1])
        assert browser.get(page.url.join("/api/v1/whoami")).json()["scope"] == "admin"


def test_first_start_makes_a_private_token_and_a_link_that_logs_in(rig):
    port = free_port()
    rig.start([RANKWATCH, "serve", "--port", port])
    link = until(lambda: links(rig))[0]
    state = rig.folder / "state/rankwatch"
    assert link.startswith(f"http://127.0.0.1:{port}/")
    assert (state / "token").read_text().strip() not in rig.output()
    with httpx.Client(follow_redirects=True, trust_env=False, timeout=30) as browser:
        assert browser.get(f"http://127.0.0.1:{port}/api/v1/jobs").status_code == 401
        assert "No jobs yet" in browser.get(link).text
    assert [path.name for path in (state, *state.iterdir()) if path.stat().st_mode & 0o077] == []


def test_even_the_shortest_run_is_recorded(rig):
    assert rig.call("run", "--job", "brief", "true").returncode == 0
    until(lambda: not rig.living())
    rig.start([RANKWATCH, "serve", "--port", free_port()])
    until(lambda: links(rig))
    assert re.search(rb"finished +brief", rig.call("status").stdout)


def test_demo_shows_the_verdict_and_the_link(rig):
    done = rig.call("demo", "--linger", "1")
    assert done.returncode == 0, done.stderr
    assert re.search(
        rb"rank 2 on \S+ is blocked at train.py:\d+ \(DataLoader worker\)", done.stdout
    )
    assert re.search(
        rb"Dashboard: http://127.0.0.1:\d+/login\?code=\S+&next=/incidents/", done.stdout
    )
    until(lambda: not rig.living())
