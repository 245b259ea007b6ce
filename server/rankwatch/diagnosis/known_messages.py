"""The one table of messages that explain a failure, with what each means and what to do."""

import functools
import re
from typing import Literal, NamedTuple

from rankwatch.diagnosis.verdict import Suspect


class Known(NamedTuple):
    pattern: str
    suspect: Suspect
    meaning: str
    remedy: str
    role: Literal["cause", "mismatch", "peer_gone", "timeout", "stop"] = "cause"
    """`peer_gone` and `timeout` mark a victim, and `stop` an order from outside."""


_DRAIN = "Drain the node, reset or replace the GPU, and restart from the last checkpoint."
_VICTIM = "Look at the rank that it was waiting for."

# The first match wins, so a specific message stands before a general one.
TABLE = (
    Known(
        r"RSMI device mutex|rsmi_init\(\) failed",
        "environment",
        "ROCm's SMI library waits for a mutex in /dev/shm that an earlier process left locked",
        "Stop all rocm_smi programs on the node, delete /dev/shm/rocm_smi*, and start again.",
    ),
    Known(
        r"fallen off the bus|Unable to determine the device handle|GPU is lost",
        "hardware",
        "a GPU has left the PCIe bus",
        "Drain the node. It needs a power cycle, and repair if this recurs.",
    ),
    Known(
        r"Xid \([^)]*\): (?:13|31|43)\b|illegal memory access|device-side assert|misaligned "
        r"address",
        "code",
        "a GPU kernel faulted, most often on a bad index",
        "Run again with CUDA_LAUNCH_BLOCKING=1 to find the kernel. If it follows the GPU, "
        "test that.",
    ),
    Known(
        r"uncorrectable (?:ECC|NVLink) error|Xid \([^)]*\): (?!45\b)\d+|unspecified launch failure"
        r"|HW Exception by GPU|amdgpu.{0,40}GPU (?:reset|hang)",
        "hardware",
        "the GPU or its driver reports a fault",
        _DRAIN,
    ),
    Known(
        r"(?:CUDA|HIP) out of memory|OutOfMemoryError",
        "code",
        "the GPU's memory ran out",
        "Lower the batch size or sequence length, or free the memory that another process holds.",
    ),
    Known(
        r"ut of memory: Killed process|oom[-_]kill|task \d+: Out Of Memory|killed by "
        r"signal: Killed",
        "environment",
        "a process was killed, as the kernel does when the host's memory runs out",
        "Give the job more memory, or use fewer DataLoader workers and less prefetching.",
    ),
    Known(
        r"insufficient shared memory|killed by signal: Bus error|shared memory "
        r"segment.{0,80}(?:fail|No space)",
        "environment",
        "/dev/shm is too small",
        "Enlarge it: --shm-size in Docker, or a memory-backed emptyDir in Kubernetes.",
    ),
    Known(
        r"No space left on device|Disk quota exceeded",
        "environment",
        "a disk is full",
        "Free space where the job writes its checkpoints and caches.",
    ),
    Known(
        r"Stale file handle|nfs: server \S+ not responding|Transport endpoint is not connected",
        "hardware",
        "a network file system has stopped answering",
        "Check the mount on that node, and its server.",
    ),
    Known(
        r"NET/IB ?: Got async event ?: (?:port error|.{0,30}(?:fatal|catastrophic))",
        "hardware",
        "an InfiniBand port went down",
        "Check that node's port and cable with ibstat, and the switch's log.",
    ),
    Known(
        r"NET/IB ?: Got completion .{0,120}(?:error 12|status=12|RETRY_EXC_ERR)|NET/OFI "
        r"Request .{0,40}error",
        "hardware",
        "the fabric gave up on reaching the peer that the line names",
        "Check that peer's host and link first. On a congested fabric, raise NCCL_IB_TIMEOUT.",
    ),
    Known(
        r"Duplicate GPU detected",
        "code",
        "two ranks use one GPU",
        "Call torch.cuda.set_device with the local rank before the first collective.",
    ),
    Known(
        r"socketPollConnect.{0,80}(?:refused|No route)|socketStartConnect.{0,80}failed"
        r"|connectFullMesh failed",
        "environment",
        "the ranks cannot connect to each other",
        "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all nodes share.",
    ),
    Known(
        r"network addresses of \(.{0,200}cannot be retrieved",
        "environment",
        "the master's name does not resolve",
        "Give the master as an IP address, or as a name that every node can resolve.",
    ),
    Known(
        r"server socket has failed to listen|EADDRINUSE",
        "environment",
        "the master's port is taken",
        "End the earlier job that holds it, or choose another port.",
    ),
    Known(
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives|DDP "
        r"expects same model",
        "code",
        "the ranks passed different ops or sizes to one collective; the rank that says so "
        "need not be the odd one",
        "Run again with TORCH_DISTRIBUTED_DEBUG=DETAIL, which prints each rank's op and shapes.",
        "mismatch",
    ),
    Known(
        r"Connection (?:closed|reset) by (?:remote )?peer.{0,200}(?:gloo|remote worker)"
        r"|gloo.{0,200}(?:Connection (?:closed|reset)|Broken pipe|Read error|Socket closed)"
        r"|ncclRemoteError|remote process exit|Connection closed by remote peer|NCCL "
        r"communicator was aborted(?!.*imeout)"
        r"|DistNetworkError: (?!The client socket has timed out)|[Ff]ailed to recv, got 0 "
        r"bytes|RendezvousConnectionError",
        "unknown",
        "a peer went away",
        _VICTIM,
        "peer_gone",
    ),
    Known(
        r"collective operation timeout|timed out in blocking wait|Timed out waiting \d+ms"
        r"|watchdog got stuck"
        r"|dump signal|failed to pass monitoredBarrier|reached monitoredBarrier|wait "
        r"timeout after \d+ms"
        r"|Socket Timeout|waiting for clients|client socket has timed out|Timed out "
        r"initializing process group"
        r"|Application timeout caused pair closure|RendezvousTimeoutError",
        "unknown",
        "this rank gave up waiting",
        _VICTIM,
        "timeout",
    ),
    Known(
        r"death signal, shutting down workers|SignalException|^KeyboardInterrupt|DUE TO "
        r"(?:TIME LIMIT|PREEMPTION|JOB REQUEUE)",
        "unknown",
        "the job was told to stop",
        "",
        "stop",
    ),
)
CUES = (
    *("RSMI device", "rsmi_init", "off the bus", "device handle", "GPU is lost", "Xid ("),
    *("illegal memory", "side assert", "misaligned add", "uncorrectable", "launch failure"),
    *("HW Exception", "GPU reset", "GPU hang", "ut of memory", "OutOfMemory", "Out Of Memory"),
    *("oom_kill", "oom-kill", "by signal: ", "shared memory", "No space left", "quota exceeded"),
    *("Stale file", "nfs: server", "endpoint is not", "Got async event", "Got completion"),
    *("NET/OFI Request", "Duplicate GPU", "PollConnect", "StartConnect", "connectFullMesh"),
    *("network addresses of", "failed to listen", "EADDRINUSE", "preamble.length"),
    *("Detected mismatch", "expects same model"),
)
"""Every message of a cause or a mismatch has one of these, so a log is searched for them first."""

_PATTERNS = [(re.compile(known.pattern, re.S), known) for known in TABLE]


@functools.lru_cache(maxsize=4096)
def recognise(text: str) -> Known | None:
    return next((known for pattern, known in _PATTERNS if pattern.search(text)), None)
