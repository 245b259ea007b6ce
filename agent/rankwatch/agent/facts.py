"""A node's versions and settings. They should be the same on all nodes of a job."""

import os
import re

from rankwatch.agent import procfs
from rankwatch.agent.redaction import redact

MAX_FACTS = 80
# Only these variables leave the node.
_ALLOWED = re.compile(
    r"(TORCH_)?(NCCL|RCCL|GLOO)_|FI_|UCX_|CUDA_(LAUNCH_BLOCKING|DEVICE_MAX_CONNECTIONS)$|TORCH_DISTRIBUTED_DEBUG$"
)
_OWN_TO_A_NODE = re.compile(r"_FILE$|_DIR$|HOSTID$")


def facts_of(pid: int, torch: str) -> dict[str, str]:
    found = {
        "torch": torch,
        "python": os.path.basename(procfs.link(f"{pid}/exe")),
        "kernel": os.uname().release,
        "CPU": _first(rb"model name\s*: (.*)", procfs.read("cpuinfo")),
        "NVIDIA driver": _first(rb" (\d{3}\.[\d.]+) ", procfs.read("driver/nvidia/version")),
    }
    for name, value in sorted(procfs.environment(pid).items()):
        if _ALLOWED.match(name) and not _OWN_TO_A_NODE.search(name) and len(found) < MAX_FACTS:
            found[name[:100]] = redact(f"{name}={value}").partition("=")[2][:200]
    return {name: value for name, value in found.items() if value}


def _first(pattern: bytes, text: bytes) -> str:
    found = re.search(pattern, text)
    return found[1].decode(errors="replace") if found else ""
