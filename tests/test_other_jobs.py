"""Old torch, other launchers, refused ptrace, and `attach`."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from conftest import require
from rig import (
    JOB_PYTHON,
    JOBS,
    RANKWATCH,
    STALL_AFTER,
    free_port,
    line_of,
    run_command,
    start_tasks,
    text_of,
    torchrun,
    until,
)
from test_hangs import HANGS, STUCK_SAMPLE, assert_names

LAUNCHED = JOBS / "launched.py"
CULPRIT = line_of("launched.py", "culprit")[0]


def environment(name):
    """`make environments` builds these."""
    python = Path(
        os.environ.get("TEST_ENVIRONMENTS", ".environments"), name, "bin/python"
    ).absolute()
    return require(python.exists() and python, f"the environment {name}")


@pytest.mark.parametrize("name_of_torch", ["torch-1.12", "torch-2.4"])
@pytest.mark.parametrize(
    "program", ["loader", "chain_of_groups", "other_op", "group_order", "raises"]
)
def test_torch_without_a_flight_recorder(rig, server, name, name_of_torch, program):
    hang = HANGS[program]
    launcher = [environment(name_of_torch), *torchrun(hang.ranks)[1:]]
    rig.start([*run_command(name), *launcher, JOBS / "hangs.py", program], server.env)
    assert_names(server.alert(name, rig=rig), program, hang._replace(says=hang.says[:1]))


@pytest.mark.parametrize("name_of_torch", ["torch-1.12", "torch-2.4"])
def test_old_python_tells_one_long_call_from_many_short_ones(rig, name_of_torch):
    source = {"PYTHONPATH": str(JOBS.parents[1] / "agent")}
    done = rig.call(JOBS / "device_wait.py", program=environment(name_of_torch), env=source)
    in_a_loop, at_rest = map(float, done.stdout.split())
    assert (done.returncode, in_a_loop, at_rest > 0) == (0, 0, True), done


def frameworks(tool="python"):
    return environment("frameworks").with_name(tool)


LAUNCHERS = {
    "c10d": lambda: [
        *torchrun(2, "--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0"),
        LAUNCHED,
        "plain",
    ],
    "launch": lambda: [
        JOB_PYTHON,
        "-m",
        "torch.distributed.launch",
        *torchrun(2)[3:],
        LAUNCHED,
        "plain",
    ],
    "spawn": lambda: [JOB_PYTHON, LAUNCHED, "spawn"],
    "fork": lambda: [JOB_PYTHON, LAUNCHED, "fork"],
    "mpirun": lambda: [
        require(shutil.which("mpirun"), "Open MPI"),
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        2,
        JOB_PYTHON,
        LAUNCHED,
        "mpi",
    ],
    "lightning": lambda: [frameworks(), LAUNCHED, "lightning"],
    "accelerate": lambda: [
        frameworks("accelerate"),
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={free_port()}",
        LAUNCHED,
        "accelerate",
    ],
    "deepspeed": lambda: [
        frameworks("deepspeed"),
        "--num_accelerators=2",
        f"--master_port={free_port()}",
        LAUNCHED,
        "deepspeed",
    ],
    "ray": lambda: [frameworks(), LAUNCHED, "ray"],
}
FRAMEWORK_SETTINGS = {
    "DS_ACCELERATOR": "cpu",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_launcher(rig, server, name, launcher):
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        env = server.env | FRAMEWORK_SETTINGS | {"PORT": str(free_port()), "RAY_TMPDIR": short}
        env |= {"HOME": short} if launcher == "ray" else {}
        rig.start([*run_command(name, "--stall-after", "8"), *LAUNCHERS[launcher]()], env)
        incident = server.alert(name, rig=rig)
        rig.close()
    assert (incident["kind"], incident["culprits"], incident["waiting"]) == ("blocked", [1], [0]), (
        text_of(incident)
    )
    assert CULPRIT in text_of(incident)


@pytest.mark.parametrize("launcher", ["spawn", "fork"])
def test_exception_that_mp_spawn_catches_is_reported_with_its_line(rig, server, name, launcher):
    rig.start(
        [*run_command(name), *LAUNCHERS[launcher]()],
        server.env | {"PORT": str(free_port()), "CRASH": "1"},
    )
    assert (
        server.alert(name)["summary"]
        == f"rank 1 on node-0 raised KeyError at {line_of('launched.py', 'crash')[0]}"
    )


def test_job_that_drops_the_probe_is_judged_by_its_stacks(rig, server, name):
    rig.start(
        [*run_command(name), "env", "PYTHONPATH=", *torchrun(2), LAUNCHED, "plain"], server.env
    )
    assert server.alert(name, rig=rig)["summary"] == f"rank 1 on node-0 is blocked at {CULPRIT}"


def test_nodes_whose_launcher_hides_in_a_script_are_one_job(rig, server, name):
    port = free_port()
    for node in 0, 1:
        launcher = torchrun(1, "--nnodes=2", f"--node_rank={node}", f"--master_port={port}")
        (rig.folder / f"{node}").mkdir()
        (rig.folder / f"{node}/{name}.sh").write_text(
            f"{' '.join(launcher)} {LAUNCHED} plain; true"
        )
        rig.start(
            [
                RANKWATCH,
                "run",
                "--node",
                f"node-{node}",
                "--stall-after",
                STALL_AFTER,
                "sh",
                f"{node}/{name}.sh",
            ],
            server.env,
        )
    assert server.alert(f"{name}.sh")["culprit_nodes"] == ["node-1"]
    assert server.job(f"{name}.sh")["node_count"] == 2


@pytest.mark.parametrize("program", ["blocked", "gil", "loader"])
def test_verdict_has_the_line_where_ptrace_is_refused(rig, server, name, program):
    rig.start(
        [
            sys.executable,
            JOBS / "without_ptrace.py",
            *run_command(name),
            *torchrun(2),
            JOBS / "hangs.py",
            program,
        ],
        server.env,
    )
    assert_names(
        server.alert(name, rig=rig),
        program,
        HANGS[program]._replace(
            says=("ptrace is refused", *[STUCK_SAMPLE] * (program == "loader"))
        ),
    )


def attach(rig, pid):
    done = rig.call("attach", "--json", str(pid))
    return json.loads(done.stdout) if done.returncode < 2 else None


@pytest.mark.parametrize(
    "program",
    [
        "blocked",
        "loader",
        "gil",
        "stopped",
        "other_op",
        "send_cycle",
        "chain_of_groups",
        "trains_in_a_thread",
        "before_joining",
    ],
)
def test_attach_diagnoses_a_job_that_already_hangs(rig, program):
    hang = HANGS[program]
    launcher = rig.start([*torchrun(hang.ranks), JOBS / "hangs.py", program])
    assert_names(
        until(lambda: attach(rig, launcher.pid), explain=rig.output),
        program,
        hang._replace(says=()),
    )


@pytest.mark.parametrize("launcher", ["spawn", "lightning"])
def test_attach_numbers_ranks_that_have_no_rank_variable(rig, launcher):
    job = rig.start(LAUNCHERS[launcher](), {"PORT": str(free_port())})
    until((rig.folder / "hangs").exists, explain=rig.output)
    incident = until(lambda: attach(rig, job.pid), explain=rig.output)
    assert (incident["culprits"], incident["site"]) == ([1], CULPRIT)


def test_attach_names_a_spawned_rank_that_hangs_in_its_imports(rig):
    job = rig.start(LAUNCHERS["spawn"](), {"PORT": str(free_port()), "LATE": "2"})
    until((rig.folder / "importing").exists, explain=rig.output)
    incident = until(lambda: attach(rig, job.pid), explain=rig.output)
    assert (incident["kind"], incident["culprits"]) == ("rendezvous", [1]), text_of(incident)
    assert "launched.py" in incident["site"]


def test_attach_does_not_take_one_nodes_spawned_ranks_for_the_whole_job(rig):
    port = {"PORT": str(free_port())}
    _, job = (rig.start([JOB_PYTHON, LAUNCHED, "spawn_on_two_nodes", n], port) for n in (0, 1))
    until((rig.folder / "hangs").exists, explain=rig.output)
    incident = until(lambda: attach(rig, job.pid), explain=rig.output)
    assert (incident["kind"], incident["culprits"]) == ("unexplained", []), text_of(incident)
    assert "other nodes" in incident["advice"]


def test_attach_finds_no_fault_in_a_healthy_job(rig):
    tasks = start_tasks(rig, None, "", "hangs.py on_cue", wrap=False)
    until(lambda: b"advances" in rig.call("attach", str(tasks[0].pid)).stdout)
    assert rig.call("attach", "--json", str(tasks[1].pid)).stdout == b"null\n"
