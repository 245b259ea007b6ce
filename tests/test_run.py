"""Under `run`, a command behaves as it does bare."""

import os
import random
import re
import select
import signal
import socket
import subprocess
import sys
import termios
import time

import pytest
from rig import RANKWATCH, Server, children_of, free_port, until

CATCH = """
import os, signal, sys, time
for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
    signal.signal(number, lambda n, _: os.write(1, signal.Signals(n).name.encode() + b"\\n"))
print("ready", flush=True)
sys.stdin.readline()
"""


@pytest.fixture
def run(rig, server):
    return lambda script, **options: rig.call(
        "run", "--", sys.executable, "-c", script, **{"env": server.env} | options
    )


def test_streams_arrive_byte_for_byte(run):
    data = random.Random(1).randbytes(5 << 20)
    done = run(
        "import sys; d = sys.stdin.buffer.read(); sys.stdout.buffer.write(d); "
        "sys.stderr.buffer.write(d[::-1])",
        stdin=data,
    )
    assert (done.stdout, done.stderr) == (data, data[::-1])


def test_stdout_and_stderr_keep_their_order_in_one_file(rig, server):
    script = "import os\nfor n in range(2000): os.write(1 + n % 2, b'%d ' % n)"
    assert rig.start([RANKWATCH, "run", sys.executable, "-c", script], server.env).wait(60) == 0
    assert rig.output().split() == [str(number) for number in range(2000)]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("raise SystemExit(42)", 42),
        ("import os; os.kill(os.getpid(), 9)", -9),
        ("import os; os.kill(os.getpid(), 15)", -15),
    ],
)
def test_exit_status_passes_through(run, script, code):
    assert run(script).returncode == code


def test_missing_command_is_127(rig, server):
    done = rig.call("run", "no-such-program", env=server.env)
    assert (done.returncode, done.stderr.count(b"\n")) == (127, 1)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_arrives_exactly_once(rig, server, send, number):
    job = rig.start([RANKWATCH, "run", sys.executable, "-c", CATCH], server.env)
    until(lambda: "ready" in rig.output())
    for count in 1, 2:
        send(job.pid, number)
        until(lambda count=count: rig.output().count(number.name) >= count)
        time.sleep(0.4)
    job.communicate(b"\n", 60)
    assert (job.returncode, rig.output().split()) == (0, ["ready", number.name, number.name])


def test_environment_gains_only_the_probe_and_loses_our_secrets(rig, server):
    env = server.env | {
        "RANKWATCH_WEBHOOK": "http://127.0.0.1/secret",
        "LC_ALL": "",
        "LC_CTYPE": "",
        "LANG": "C",
    }
    bare, watched = (
        set(rig.call(*words, "-0", env=env, program=program).stdout.split(b"\0"))
        for program, words in (("env", []), (RANKWATCH, ["run", "env"]))
    )
    assert {entry.partition(b"=")[0] for entry in bare ^ watched} == {
        b"PYTHONPATH",
        b"RANKWATCH_TOKEN",
        b"RANKWATCH_WEBHOOK",
    }
    assert not any(server.token.encode() in entry for entry in watched)


def test_users_own_sitecustomize_runs(rig, server, run):
    (rig.folder / "sitecustomize.py").write_text("MINE = True")
    done = run(
        "import sitecustomize; print(sitecustomize.MINE)",
        env=server.env | {"PYTHONPATH": str(rig.folder)},
    )
    assert (done.stdout, done.stderr) == (b"True\n", b"")


def test_jobs_packages_do_not_shadow_ours(rig, server):
    for name in "click", "websockets":
        (rig.folder / f"{name}.py").write_text("raise ImportError")
    done = rig.call("run", "true", env=server.env | {"PYTHONPATH": str(rig.folder)})
    assert (done.returncode, done.stderr) == (0, b"")


def test_inherited_descriptors_reach_the_job(rig, server):
    """MPI hands its ranks one."""
    reader, writer = os.pipe()
    rig.start(
        [RANKWATCH, "run", sys.executable, "-c", f"import os; os.write({writer}, b'hi')"],
        server.env,
        pass_fds=[writer],
    )
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b"hi"


def test_job_learns_that_its_reader_has_left(rig, server):
    job = rig.start([RANKWATCH, "run", "yes"], server.env, stdout=subprocess.PIPE)
    job.stdout.read(10)
    job.stdout.close()
    assert job.wait(60) == -signal.SIGPIPE


def test_process_that_outlives_the_command_can_still_print(rig, server):
    job = rig.start(
        [RANKWATCH, "run", "sh", "-c", "(until [ -e go ]; do sleep 0.1; done; echo late) &"],
        server.env,
    )
    assert job.wait(60) == 0
    (rig.folder / "go").touch()
    until(lambda: rig.output() == "late\n" and not rig.living())


@pytest.mark.parametrize("victim", ["supervisor", "agent"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_job_outlives_its_monitor(rig, server, name, victim, number):
    script = "until [ -e go ]; do sleep 0.1; done; echo done"
    job = rig.start([RANKWATCH, "run", "--job", name, "sh", "-c", script], server.env)
    server.job(name)
    agent = children_of(job.pid)[1]
    os.kill(job.pid if victim == "supervisor" else agent, number)
    (rig.folder / "go").touch()
    if (victim, number) == ("supervisor", signal.SIGSTOP):
        until(lambda: len(rig.living()) <= 3)
        job.send_signal(signal.SIGCONT)
    until(
        lambda: rig.output() == "done\n" and not rig.living() if job.poll() is not None else False
    )
    assert job.returncode == (-9 if (victim, number) == ("supervisor", signal.SIGKILL) else 0)
    assert not list(rig.folder.glob("rankwatch-*"))


@pytest.mark.parametrize("trouble", ["absent", "mute", "refusing"])
def test_job_ends_as_usual_after_one_warning(rig, server, trouble):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = {"absent": free_port(), "mute": mute.getsockname()[1], "refusing": server.port}[
            trouble
        ]
        env = {"RANKWATCH_SERVER": f"http://127.0.0.1:{port}", "RANKWATCH_TOKEN": "wrong"}
        for script in "echo out; exit 3", "sleep 3; echo out; exit 3":
            done = rig.call("run", "sh", "-c", script, env=env)
            assert (done.returncode, done.stdout) == (3, b"out\n")
            assert re.fullmatch(rb"rankwatch: .*\n", done.stderr), done.stderr
            assert (b"token" in done.stderr) == (trouble == "refusing")
    until(lambda: not rig.living())


class Terminal:
    """An interactive bash on a pseudo-terminal."""

    def __init__(self, rig, env):
        self.master, slave = os.openpty()
        termios.tcsetwinsize(slave, (30, 111))
        rig.start(
            ["setsid", "--ctty", "bash", "--norc", "-i"],
            env | {"PS1": "$ ", "TERM": "dumb", "HISTFILE": ""},
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=False,
        )
        os.close(slave)
        self.seen = b""

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        def arrived():
            while select.select([self.master], [], [], 0)[0]:
                self.seen += os.read(self.master, 65536)
            return text in self.seen

        until(arrived, explain=lambda: self.seen)
        before, _, self.seen = self.seen.partition(text)
        return before


@pytest.fixture
def terminal(rig, server):
    terminal = Terminal(rig, server.env)
    yield terminal
    os.close(terminal.master)


def start_in(terminal, rig, script):
    (rig.folder / "job.py").write_text(script)
    terminal.type(f"{RANKWATCH} run {sys.executable} job.py\n")


def test_terminal_is_still_a_terminal(rig, terminal):
    start_in(
        terminal,
        rig,
        "import os\nprint([os.isatty(n) for n in range(3)], "
        "os.get_terminal_size(2).columns)\nprint('10%\\r99%')\ninput()\nprint('now', "
        "os.get_terminal_size(1).columns)",
    )
    terminal.expect(b"[True, True, True] 111\r\n10%\r99%\r\n")
    termios.tcsetwinsize(terminal.master, (30, 77))
    time.sleep(1)
    terminal.type("\n")
    terminal.expect(b"now 77")


def test_ctrl_c_arrives_once_and_ctrl_z_suspends(rig, terminal):
    start_in(terminal, rig, CATCH + "print('bye')")
    terminal.expect(b"ready")
    terminal.type("\x03")
    terminal.expect(b"SIGINT")
    terminal.type("\x1a")
    before = terminal.expect(b"Stopped")
    terminal.type("fg; echo code=$?\n")
    terminal.expect(b"job.py")
    terminal.type("\n")
    before += terminal.expect(b"bye")
    terminal.expect(b"code=0")
    assert b"SIGINT" not in before


def test_breakpoint_is_interactive(rig, terminal):
    start_in(terminal, rig, "answer = 6\nbreakpoint()\nprint('went on')")
    terminal.expect(b"(Pdb) ")
    terminal.type("p answer * 7\n")
    terminal.expect(b"42")
    terminal.type("c\n")
    terminal.expect(b"went on")


@pytest.mark.parametrize(
    "arguments",
    [
        "run --stall-after nan true",
        "run --stall-after -1 true",
        "run --server ftp://x true",
        "run --server http://[ true",
        "run --bogus true",
        "run",
        "serve --port 99999",
        "serve --db nonsense",
        "serve --db mysql://u:hunter2@127.0.0.1/x",
        "serve --db sqlite:////no/such/folder/db",
        "serve --db postgresql://u:hunter2@127.0.0.1:1/x",
        "serve --webhook hunter2",
        "serve --webhook http://127.0.0.1/hunter2#colour=red",
        "serve --host no.such.host.invalid",
        "status",
        "explain /no/such/file",
        "attach 4194303",
        "frobnicate",
    ],
)
def test_bad_input_gets_one_clear_line(rig, arguments):
    done = rig.call(*arguments.split())
    assert done.returncode == 2
    assert re.fullmatch(rb"rankwatch: .+\n", done.stderr), done.stderr
    assert b"hunter2" not in done.stderr


def test_serve_refuses_a_taken_port_and_a_taken_database(rig):
    first = Server(rig)
    assert b"already has this database" in rig.call("serve", "--db", first.db).stderr
    assert b"Address already in use" in rig.call("serve", "--port", str(first.port)).stderr


def test_run_imports_no_server_code(rig, server):
    done = rig.call("run", "true", env=server.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert b"rankwatch.agent.watcher" in done.stderr
    assert not re.search(rb"rankwatch\.(server|diagnosis)|fastapi|sqlalchemy", done.stderr)
