"""What a command line and an environment say about a job, before any rank exists."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from rankwatch.wire.observations import MAX_RANKS, Launch

_TORCHRUN = re.compile(r"(^|/)torchrun$|^torch\.distributed\.(run|launch)$")
_SWITCHES = {"standalone", "module", "m", "no-python", "run-path", "use-env", "virtual-local-rank"}
# What Slurm calls a job that nobody has named.
_UNTELLING_NAMES = {"", "bash", "sh", "wrap", "interactive", "rankwatch"}
_TASK_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]
_SCHEDULER_VARIABLES = [
    ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    ("PBS_JOBID",),
    ("LSB_JOBID",),
]


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,7}", text) and int(text) <= MAX_RANKS else None


def _torchrun_options(
    command: Sequence[str], environment: Mapping[str, str]
) -> dict[str, str] | None:
    start = next((i for i, word in enumerate(command[:8]) if _TORCHRUN.search(word)), None)
    if start is None:
        return None
    options = {
        name[4:].lower().replace("_", "-"): value
        for name, value in environment.items()
        if name.startswith("PET_")
    }
    words = iter(command[start + 1 :])
    for word in words:
        if not word.startswith("-"):
            break
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("_", "-")
        options[name] = value if equals else "1" if name in _SWITCHES else next(words, "")
    return options


def launch_of(command: Sequence[str], environment: Mapping[str, str]) -> Launch | None:
    """None unless the command is torchrun."""
    options = _torchrun_options(command, environment)
    if options is None:
        return None
    least, elastic, _ = options.get("nnodes", "1").partition(":")
    static = options.get("rdzv-backend", "static") == "static" and "standalone" not in options
    master = options.get("rdzv-endpoint", "")
    if static and not master:
        master = f"{options.get('master-addr', '127.0.0.1')}:{options.get('master-port', '29500')}"
    elif master and not re.search(r":\d+$", master):
        master += ":29400"
    return Launch(
        nodes=_number(least) or 1,
        elastic=bool(elastic),
        node_rank=_number(options.get("node-rank", "0")) if static else None,
        master=master[:300],
    )


def task_identity(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """The rank and world size that a launcher meant a process to have. torch has the last word."""
    for rank_name, size_name in _TASK_VARIABLES:
        rank, size = (_number(environment.get(name, "")) for name in (rank_name, size_name))
        if rank is not None and size and rank < size:
            return rank, size
    return None


def default_name(command: Sequence[str], environment: Mapping[str, str]) -> str:
    scripts = [word for word in command if word.endswith((".py", ".sh")) and " " not in word]
    modules = [b for a, b in pairwise(command) if a == "-m"]
    script = (scripts or [m for m in modules if not _TORCHRUN.search(m)] or command)[0]
    given = environment.get("SLURM_JOB_NAME", "")
    return given if given not in _UNTELLING_NAMES else os.path.basename(script) or "job"


def master_in(environment: Mapping[str, str]) -> str:
    return f"{environment.get('MASTER_ADDR', '')}:{environment.get('MASTER_PORT', '')}"


def shared_key(master: str, environment: Mapping[str, str]) -> str:
    """The key of the job whose nodes meet at this address."""
    return f"master {master} {_scheduler_id(environment)}"


def _scheduler_id(environment: Mapping[str, str]) -> str:
    for variables in _SCHEDULER_VARIABLES:
        if variables[0] in environment:
            return ".".join(environment.get(variable, "0") for variable in variables)
    return ""


def job_key(
    name: str | None, launch: Launch | None, environment: Mapping[str, str], agent: str
) -> str:
    scheduler = _scheduler_id(environment)
    if name:
        return f"name {name} {scheduler}"
    if launch:
        return shared_key(launch.master, environment) if launch.spans_nodes else f"agent {agent}"
    if "SLURM_STEP_ID" in environment:
        return f"step {scheduler} {environment['SLURM_STEP_ID']}"
    if task_identity(environment) or "NODE_RANK" in environment:
        master, mpi = master_in(environment), environment.get("PMIX_NAMESPACE", "")
        if scheduler or mpi or master != ":":
            return f"{shared_key(master, environment)} {mpi}"
    return f"agent {agent}"
