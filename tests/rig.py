"""Real processes for tests: servers, webhook receivers and jobs, all on loopback."""

import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

JOBS = Path(__file__).parent / "jobs"
RANKWATCH = str(Path(sys.executable).with_name("rankwatch"))
JOB_PYTHON = os.environ.get("TEST_JOB_PYTHON", sys.executable)
STALL_AFTER = 4
SECRET = "whsec_" + "A" * 44
PATIENCE_SECONDS = int(os.environ.get("TEST_PATIENCE", 300))


def until(condition, seconds=PATIENCE_SECONDS, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"nothing came in {seconds} s\n{explain()}"
        time.sleep(0.1)
    return result


_ports = iter(
    range(12_000 + 2000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw8")[2:]) % 20_000, 32_000)
)


def free_port():
    """Below the kernel's own range, and apart for each worker, so nothing takes it first."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return port
    raise AssertionError("no free port")


def line_of(file, marker, function=None):
    """FILE:LINE of each line that ends in a comment, in one function or anywhere."""
    found, inside = [], function is None
    for number, line in enumerate((JOBS / file).read_text().splitlines(), 1):
        if function and re.match(r"def |class ", line):
            inside = line.startswith(f"def {function}(")
        if inside and line.endswith(f"# {marker}"):
            found.append(f"{file}:{number}")
    return found


def children_of(pid):
    """Of `run`, they are the command, the agent and the witness."""
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def text_of(incident):
    return "\n".join([incident["summary"], *incident["evidence"]])


class Rig:
    """One test's scratch folder and processes. Each process carries a tag, so all can be ended."""

    def __init__(self, folder):
        self.folder, self.tag, self.processes = folder, secrets.token_hex(8), []
        self.environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("RANKWATCH_", "PYTEST_"))
        }
        self.environment |= {
            "RIG_TAG": self.tag,
            "TMPDIR": str(folder),
            "XDG_STATE_HOME": str(folder / "state"),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONDONTWRITEBYTECODE": "1",
            "RES_OPTIONS": "attempts:0",
        }

    def start(self, command, env=None, **options):
        with (self.folder / "output").open("ab") as output:
            options = {
                "stdin": subprocess.PIPE,
                "stdout": output,
                "stderr": output,
                "start_new_session": True,
            } | options
            process = subprocess.Popen(
                [str(word) for word in command],
                env=self.environment | (env or {}),
                cwd=self.folder,
                **options,
            )
        self.processes.append(process)
        return process

    def call(self, *arguments, env=None, stdin=b"", program=RANKWATCH):
        pipe = subprocess.PIPE
        process = self.start([program, *arguments], env, stdout=pipe, stderr=pipe)
        out, err = process.communicate(stdin, PATIENCE_SECONDS)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def living(self, marker=b""):
        found = []
        for entry in Path("/proc").iterdir():
            with contextlib.suppress(OSError):
                environment = (entry / "environ").read_bytes() if entry.name.isdigit() else b""
                if f"RIG_TAG={self.tag}".encode() in environment and marker in environment:
                    found.append(int(entry.name))
        return found

    def send(self, number, marker=b""):
        for pid in self.living(marker):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self):
        for process in self.processes:
            process.kill()
        until(lambda: self.send(signal.SIGKILL) or not self.living())
        for process in self.processes:
            process.wait()
            for stream in process.stdin, process.stdout, process.stderr:
                with contextlib.suppress(OSError, AttributeError):
                    stream.close()


class Receiver:
    """Answers with the statuses in `script`, and then with 204."""

    def __init__(self):
        self.requests, self.script, self.gate = [], [], threading.Event()
        self.gate.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                receiver.requests.append((self.path, dict(self.headers), body, time.time()))
                receiver.gate.wait()
                with contextlib.suppress(OSError):
                    self.send_response(receiver.script.pop(0) if receiver.script else 204)
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def bodies(self, path="/"):
        return [
            json.loads(body) for at, _, body, _ in self.requests if at.partition("?")[0] == path
        ]

    def alerts(self, job, event="opened"):
        mine = [each for each in self.bodies() if each["data"]["job_name"] == job]
        return [each["data"] for each in mine if each["type"] == f"incident.{event}"]

    def close(self):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()


class Server:
    def __init__(self, rig, *options, db=None, token=None, receiver=None):
        self.rig, self.port, self.token = rig, free_port(), token or secrets.token_hex(16)
        self.url, self.receiver = f"http://127.0.0.1:{self.port}", receiver
        self.db = db or f"sqlite:///{rig.folder}/db"
        self.options = [*options, *(["--webhook", f"{receiver.url}/"] if receiver else [])]
        self.env = {"RANKWATCH_TOKEN": self.token, "RANKWATCH_SERVER": self.url}
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=30)
        self.start()

    def start(self):
        command = [RANKWATCH, "serve", "--port", self.port, "--db", self.db, *self.options]
        self.process = self.rig.start(command, self.env | {"RANKWATCH_WEBHOOK_SECRET": SECRET})
        until(self._is_up, explain=self.rig.output)

    def _is_up(self):
        assert self.process.poll() is None, self.rig.output()
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/healthz")
        return None

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get(self, path, **query):
        answer = self.http.get(f"/api/v1{path}", params=query)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def job(self, name, *states):
        """Wait for the one job of this name to be in one of these states."""

        def look():
            jobs = self.get("/jobs", name=name)["items"]
            assert len(jobs) <= 1, jobs
            return jobs and (not states or jobs[0]["state"] in states) and jobs[0]

        return until(look, explain=lambda: str(self.get("/jobs", name=name)))

    def incidents(self, name):
        return self.get(f"/jobs/{self.job(name)['id']}/incidents")["items"]

    def alert(self, name, event="opened", rig=None):
        explain = lambda: f"{self.get('/jobs', name=name)}\n{(rig or self.rig).output()[-3000:]}"  # noqa: E731 - one use
        return until(lambda: self.receiver.alerts(name, event), explain=explain)[0]


def run_command(name, *options, node="node-0"):
    return [
        RANKWATCH,
        "run",
        "--job",
        name,
        "--node",
        node,
        "--stall-after",
        STALL_AFTER,
        *options,
        "--",
    ]


def torchrun(ranks, *options):
    return [
        JOB_PYTHON,
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        *(options or [f"--master_port={free_port()}"]),
    ]


def start_tasks(rig, server, name, program, ranks=2, options=(), env=None, wrap=True, **popen):
    """One process for each rank, each on its own node, as srun starts them."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    file, *arguments = program.split()
    return [
        rig.start(
            [
                *(run_command(name, *options, node=f"node-{rank}") if wrap else ()),
                JOB_PYTHON,
                JOBS / file,
                *arguments,
            ],
            (server.env if wrap else {})
            | shared
            | {"RANK": str(rank), "RIG_NODE": f"{rank}."}
            | (env(rank) if env else {}),
            **popen,
        )
        for rank in range(ranks)
    ]
