"""The server under large synthetic jobs, beside Prometheus on the same series."""

import contextlib
import gc
import json
import random
import re
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import records
from conftest import Postgres
from rig import Receiver, Server, free_port, start_tasks, until

from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.server import scribe
from rankwatch.server.picture import Picture
from rankwatch.server.records import utc_now
from rankwatch.server.storage import history, jobs
from rankwatch.server.storage.database import open_engine
from rankwatch.simulation.actors import nodes_of
from rankwatch.simulation.faults import Fault
from rankwatch.simulation.plan import plan_for
from rankwatch.simulation.timeline import Timeline
from rankwatch.wire.messages import Hello

from benchmarks.measuring import HERE, cpu_seconds, mebibytes, shares, spread, timed

RANKS = 16_384


def play(rig, server, name, ranks, seconds, stall_at=0, jobs=1):
    return rig.start(
        [sys.executable, HERE / "play.py", name, jobs, ranks, seconds, stall_at],
        server.env,
        stdout=subprocess.PIPE,
    )


def ingest(rig):
    for count, ranks in (1, RANKS), (1000, 8):
        server = Server(rig, db=f"sqlite:///{rig.folder}/db{count}")
        player = play(rig, server, "job", ranks, 150, jobs=count)
        until(
            lambda server=server, count=count: server.http.get("/healthz").json()["jobs"] == count
        )
        # Until the search for stragglers runs, and sampling has slowed.
        time.sleep(25 if count == 1 else 45)
        load = shares(lambda server=server: cpu_seconds(server.process.pid), 3, 14)
        assert server.get("/incidents")["items"] == []
        what = f"{count:,} job{'s' * (count > 1)} of {ranks:,} ranks"
        yield (
            f"{what}: rank updates per CPU-second",
            spread([count * ranks / share for share in load], "", 0),
        )
        yield f"{what}: peak memory", f"{mebibytes(server.process.pid, 'VmHWM'):.0f} MiB"
        player.kill()
        server.kill()


def prometheus(rig):
    """A target for each node, with what a heartbeat has: three counters, stillness, CPU and I/O."""
    if not shutil.which("prometheus"):
        yield "Prometheus", "not installed"
        return
    series = [
        f'rank_seq{{rank="{n}",group="{g}"}}' for n in range(8) for g in ("default", "dp", "tp")
    ]
    series += [f'rank_{name}{{rank="{n}"}}' for n in range(8) for name in ("still", "cpu", "io")]
    scrapes = [0]

    class Exporter(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_GET(self):
            scrapes[0] += 1
            body = (f" {int(time.time())}\n".join(series) + " 1\n").encode()
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n%s"
                % (len(body), body)
            )

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size, ThreadingHTTPServer.handle_error = 4096, lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), Exporter) as exporter:
        threading.Thread(target=exporter.serve_forever, daemon=True).start()
        targets = [
            {"targets": [f"127.0.0.1:{exporter.server_port}"], "labels": {"node": str(n)}}
            for n in range(RANKS // 8)
        ]
        config = {
            "global": {"scrape_interval": "1s"},
            "scrape_configs": [{"job_name": "ranks", "static_configs": targets}],
        }
        (rig.folder / "prometheus.yml").write_text(json.dumps(config))
        peer = rig.start(
            [
                "prometheus",
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                f"--web.listen-address=127.0.0.1:{free_port()}",
            ]
        )
        until(lambda: scrapes[0] > 5 * len(targets), explain=rig.output)
        rates = []
        for _ in range(3):
            done, used = scrapes[0], cpu_seconds(peer.pid)
            time.sleep(5)
            rates.append(8 * (scrapes[0] - done) / (cpu_seconds(peer.pid) - used))
        yield f"scraping {RANKS:,} ranks: rank updates per CPU-second", spread(rates, "", 0)
        yield "peak memory", f"{mebibytes(peer.pid, 'VmHWM'):.0f} MiB"
        peer.kill()
        exporter.shutdown()


def fill_with_past_jobs(url, count):
    with open_engine(url).begin() as connection:
        for index in range(count):
            job = records.job(
                name=f"past-{index}",
                state="finished" if index % 10 else "failed",
                ended_at=utc_now(),
            )
            jobs.save(connection, job, "", "admin", "")
            if index % 10 == 0:
                scribe.record(
                    connection,
                    records.incident(
                        job.id, resolved_at=utc_now(), culprit_nodes=[f"node-{index % 300}"]
                    ),
                    None,
                    [],
                )


def _delay(server, name, player):
    struck_at = float(player.stdout.readline())
    server.alert(name)
    return (
        next(
            at
            for _, _, body, at in server.receiver.requests
            if json.loads(body)["data"]["job_name"] == name
        )
        - struck_at
    )


def large_stall(rig):
    """With --stall-after 5, and 10,000 past jobs in the database."""
    fill_with_past_jobs(f"sqlite:///{rig.folder}/db", 10_000)
    with contextlib.closing(Receiver()) as receiver:
        server = Server(rig, receiver=receiver)
        yield (
            "stall to webhook, 8 ranks",
            f"{_delay(server, 'small', play(rig, server, 'small', 8, 12, 2)):.2f} s",
        )
        large = play(rig, server, "large", RANKS, 300, 36)
        job = until(lambda: (job := server.job("large"))["world_size"] == RANKS and job)["id"]
        time.sleep(8)
        yield from _time_pages(
            server,
            "running",
            [
                f"/jobs/{job}",
                f"/jobs/{job}/ranks/77",
                f"/api/v1/jobs/{job}/ranks",
                f"/api/v1/jobs/{job}/groups",
            ],
        )
        until(
            lambda: (
                server.job("large")["state"] != "running"
                or time.time() - started_at(server, job) > 34
            )
        )
        beside = play(rig, server, "beside", 8, 14, 1)
        yield (
            f"stall to webhook, {RANKS:,} ranks, all of which send stacks",
            f"{_delay(server, 'large', large):.2f} s",
        )
        yield (
            "stall to webhook, 8 ranks, during that burst",
            f"{_delay(server, 'beside', beside):.2f} s",
        )
        incident = server.alert("large")
        pages = [
            "/",
            "/?search=past-99",
            "/incidents",
            "/nodes",
            f"/jobs/{job}",
            f"/jobs/{job}/ranks/77",
            f"/incidents/{incident['id']}",
            f"/dumps/{incident['dump_id']}",
        ]
        calls = [
            "/jobs",
            "/incidents",
            "/nodes",
            f"/dumps/{incident['dump_id']}",
            *(
                f"/jobs/{job}/{part}"
                for part in ("ranks", "ranks/77", "groups", "nodes", "history")
            ),
        ]
        yield from _time_pages(
            server,
            "stalled",
            [*pages, *(f"/api/v1{call}" for call in calls), "/metrics", "/healthz"],
        )
        for command in "status", "stacks":
            yield (
                f"rankwatch {command}",
                spread(
                    [
                        timed(lambda command=command: rig.call(command, "large", env=server.env))
                        for _ in range(7)
                    ]
                ),
            )
        yield "peak memory", f"{mebibytes(server.process.pid, 'VmHWM'):.0f} MiB"
        with contextlib.closing(sqlite3.connect(rig.folder / "db")) as db:
            query = "SELECT length(packed) FROM dumps WHERE id = ?"
            [size] = db.execute(query, [incident["dump_id"]]).fetchone()
        yield "the stored stacks of all ranks", f"{size / 1e3:.0f} kB"
        large.kill()
        server.kill()
        server.start()
        yield from _time_pages(server, "stored", [f"/jobs/{job}", f"/jobs/{job}/ranks/77"])


def started_at(server, job):
    return datetime.fromisoformat(server.get(f"/jobs/{job}")["started_at"]).timestamp()


def _time_pages(server, state, paths):
    """Each is asked for 40 times, in turn with the others, as several viewers would."""
    times, sizes = {path: [] for path in paths}, {}
    for _ in range(40):
        for path in paths:
            answer = server.http.get(path, headers={"hx-request": "true"}).raise_for_status()
            times[path].append(1000 * answer.elapsed.total_seconds())
            sizes[path] = len(answer.content)
        time.sleep(0.25)
    for path, each in times.items():
        shown = re.sub(r"[0-9a-f]{21}", "ID", path)
        yield (
            f"{state}: {shown}",
            f"median {statistics.median(each):.0f} ms, p95 {sorted(each)[37]:.0f} ms, "
            f"{sizes[path] / 1e3:.0f} kB",
        )


def diagnosis(rig):
    for ranks in 16_384, 131_072:
        rng, picture = random.Random(1), Picture(0)
        gc.disable()
        for node in nodes_of(
            Timeline(plan_for(ranks), Fault("blocked", frozenset({4071})), rng), rng
        ):
            picture.take(
                picture.join(Hello(node.name, "job", "", node.name), 0), node.report(40), 40
            )
        seen, verdicts = picture.snapshot(), []
        times = [
            timed(lambda seen=seen, verdicts=verdicts: verdicts.append(diagnose(seen, 40).verdict))
            for _ in range(3)
        ]
        assert verdicts[0].culprits == (4071,)
        gc.enable()
        yield f"one diagnosis of {ranks:,} stalled ranks", spread(times)


def history_size(rig):
    """Noisy CPU and I/O, as real ranks have, for ten minutes."""
    rng, job, engine = random.Random(1), records.job(), open_engine(f"sqlite:///{rig.folder}/db")
    with engine.begin() as connection:
        jobs.save(connection, job, "", "admin", "")
        for index in range(60):
            usage = {
                n: (
                    10**6 + 900 * index + rng.randrange(40),
                    rng.uniform(0.8, 3),
                    rng.uniform(1e6, 1e8),
                )
                for n in range(RANKS)
            }
            history.add(connection, job.id, utc_now(), 1, index, usage)
    engine.dispose()
    yield (
        "history for a rank and an hour, before thinning",
        f"{6 * (rig.folder / 'db').stat().st_size / RANKS / 1e3:.1f} kB",
    )


def takeover(rig):
    """A new replica comes up at the old address, and must wait for the old one's lease to end."""
    with tempfile.TemporaryDirectory() as folder:
        postgres, delays = Postgres(folder), []
        try:
            for run in range(3):
                first = Server(rig, db=postgres.new_database())
                start_tasks(rig, first, f"job-{run}", "hangs.py blocked")
                until(lambda first=first, run=run: first.incidents(f"job-{run}"))
                first.kill()
                began = time.perf_counter()
                first.start()
                until(
                    lambda first=first: (
                        "rankwatch_diagnoses_total 0.0" not in first.http.get("/metrics").text
                    )
                )
                delays.append(time.perf_counter() - began)
                assert len(first.incidents(f"job-{run}")) == 1
                rig.close()
        finally:
            postgres.stop()
    yield "kill of a replica to another's first diagnosis", spread(delays)


ALL = [ingest, prometheus, large_stall, diagnosis, history_size, takeover]
