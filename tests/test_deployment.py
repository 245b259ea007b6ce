"""The Slurm example and the backup commands, as the docs give them."""

import contextlib
import sqlite3
import subprocess
import sys
from pathlib import Path

from rig import JOBS, STALL_AFTER, Server


def test_sbatch_example_requeues_a_hung_job(rig, server, name, pytestconfig):
    scripts = {
        "srun": 'exec "$@"',
        "scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi',
    }
    for program, body in scripts.items():
        (rig.folder / program).write_text(f"#!/bin/sh\n{body}\n")
        (rig.folder / program).chmod(0o755)
    (rig.folder / ".rankwatch-token").write_text(f"{server.token}\n")
    slurm = {
        "JOB_NAME": name,
        "JOB_ID": "7",
        "NNODES": "1",
        "GPUS_PER_NODE": "2",
        "JOB_NODELIST": "a",
    }
    env = {f"SLURM_{key}": value for key, value in slurm.items()}
    env |= {
        "HOME": str(rig.folder),
        "RANKWATCH_SERVER": server.url,
        "RANKWATCH_STALL_AFTER": str(STALL_AFTER),
    }
    env["PATH"] = f"{rig.folder}:{Path(sys.executable).parent}:{rig.environment['PATH']}"
    done = rig.call(
        pytestconfig.rootpath / "deploy/train.sbatch",
        JOBS / "hangs.py",
        "blocked",
        program="bash",
        env=env,
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (75, b"scontrol requeue 7")
    assert server.alert(name)["culprits"] == [1]


def test_backup_of_a_running_server_restores_its_incidents(rig, database_url, request):
    server = Server(rig, db=database_url)
    rig.call("simulate", "--ranks", "8", "--seconds", "10", "--stall", "3", env=server.env)
    server.job("simulated", "failed")
    [incident] = server.incidents("simulated")
    if database_url.startswith("sqlite"):
        with (
            contextlib.closing(sqlite3.connect(rig.folder / "db")) as live,
            contextlib.closing(sqlite3.connect(rig.folder / "copy")) as copy,
        ):
            live.backup(copy)
        restored = f"sqlite:///{rig.folder}/copy"
    else:
        restored = request.getfixturevalue("postgres").new_database()
        dump = subprocess.check_output(["pg_dump", "--format=custom", database_url])
        subprocess.run(["pg_restore", f"--dbname={restored}"], input=dump, check=True)
    again = Server(rig, db=restored)
    assert again.get(f"/incidents/{incident['id']}/file")["dump"]["answered"] == 8
