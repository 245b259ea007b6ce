"""Stands in for the probe of a rank that has none, with what its stacks alone can tell."""

import contextlib
import re
import time
from collections.abc import Iterator

from msgspec.structs import replace

from rankwatch.agent import procfs, spy
from rankwatch.agent.probe_link import Identity, Reading, Tick
from rankwatch.probe.device_wait import SYNC_NAMES
from rankwatch.probe.frames import DDP_CALLS, P2P_CALLS, SETUP_CALLS, is_backward, is_c10d_call
from rankwatch.probe.groups import DEFAULT_TIMEOUT_SECONDS
from rankwatch.probe.line import ASK_OPS
from rankwatch.probe.ownership import USER, ownership
from rankwatch.wire.observations import Group, Op, Stack

GROUP = "default"
GLOO_TIMEOUT_SECONDS = 1800.0
MAX_SOURCE_BYTES = 4 << 20
# A thread that is stuck in one call on gloo does not wake. One that returns to it each step does.
WAKEUPS_OF_PROGRESS = 3
_BACKENDS = b"gloo|nccl"
_TELLING_NAMES = re.compile(
    rf"(?<=\.)(?:{'|'.join(SYNC_NAMES)}|wait|get)(?=\()|(?:\bos|store)(?=\.)".encode()
)


def uses_gpu(pid: int) -> bool:
    return any(file.startswith(("/dev/nvidia", "/dev/kfd")) for file in procfs.open_files(pid))


class Outsider:
    def __init__(self, pid: int, identity: Identity) -> None:
        self.pid, self.identity = pid, identity
        self.tick = Tick(0, 0, time.monotonic(), time.monotonic(), (), None)
        self.reading: Reading | None = None
        self.trouble = ""
        self._stack: Stack = ()
        self._wakeups = self._workers = 0
        self._waited = False

    def sample(self) -> None:
        """This blocks for as long as py-spy takes."""
        try:
            threads = spy.dump(self.pid)
        except spy.SpyError as error:
            self.trouble, self.reading = str(error), None
            return
        main = _trainer(self.pid, threads)
        stack, now = main.stack() if main else (), time.monotonic()
        tid = (main and main.os_thread_id) or self.pid
        wakeups, on_gpu = procfs.wakeups(self.pid, tid), uses_gpu(self.pid)
        call, workers = _call_in(stack), _worker_wakeups(self.pid)
        first, tick = not self.tick.at, self.tick
        moved = stack != self._stack and not first
        restless = not first and not on_gpu and wakeups - self._wakeups >= WAKEUPS_OF_PROGRESS
        names = _names_on_line(self.pid, stack)
        waits = call is not None or ("wait" in names and "os" not in names)
        # Moving between lines is progress only if a wait for the peers is left or entered.
        changed = (waits and (moved or restless)) or (moved and self._waited)
        changed |= not first and workers != self._workers
        name = stack[call].function if call is not None else ""
        # A rank at the rendezvous polls, and tries again to connect.
        changed &= not (name == "init_process_group" and self.identity.phase == "joining")
        self._waited, self._workers = waits, workers
        changes = tick.changes + changed
        if changed:
            self.reading = None
        elif self.reading is None or moved:
            op = None if call is None else self._op(stack, call)
            self.reading = Reading(ASK_OPS.decode(), changes, [], op, names, names, 0, "", 0, None)
        self.tick = Tick(
            now,
            changes,
            now if changed else tick.changed_at,
            now if moved else tick.moved_at,
            (),
            None,
            trainer=0 if tid == self.pid else tid,
        )
        self._stack, self._wakeups, self.trouble = stack, wakeups, ""
        self._settle_identity(name, on_gpu)

    def _settle_identity(self, call: str, on_gpu: bool) -> None:
        size = self.identity.world_size
        if call == "init_process_group":
            self.identity = replace(self.identity, phase="joining", groups=())
        elif call or self.identity.phase != "starting" or any(_threads_named(self.pid, _BACKENDS)):
            timeout = DEFAULT_TIMEOUT_SECONDS if on_gpu else GLOO_TIMEOUT_SECONDS
            group = Group(GROUP, GROUP, "nccl" if on_gpu else "gloo", ((0, size, 1),), timeout)
            self.identity = replace(self.identity, phase="joined", groups=(group,))

    def _op(self, stack: Stack, index: int) -> Op:
        name = stack[index].function
        if name in SETUP_CALLS:
            return Op(name)
        if name in DDP_CALLS or name.endswith("backward"):
            return Op(DDP_CALLS.get(name, "all_reduce"), GROUP if name in DDP_CALLS else "")
        own, wrapper = self._arguments(index)
        if name in P2P_CALLS:
            peer = own.get("src" if name.endswith("recv") else "dst", "")
            return Op(name[-4:], GROUP, p2p=True, peer=int(peer) if peer.isdecimal() else None)
        # A call replaces `group=None` by the default group, but its wrapper has what was passed.
        passed = wrapper.get("args", "...") + wrapper.get("kwargs", "...")
        is_default = own.get("group") == "None" or not ("ProcessGroup" in passed or "..." in passed)
        return Op(name, GROUP if is_default else "")

    def _arguments(self, index: int) -> list[dict[str, str]]:
        """The locals of a frame and of its caller. Only a peer's number leaves the node."""
        with contextlib.suppress(spy.SpyError):
            main = _trainer(self.pid, spy.dump(self.pid, with_locals=True))
            if main and len(frames := main.frames[index : index + 2]) == 2:
                return [
                    {each.name: each.repr or "" for each in frame.locals or ()} for frame in frames
                ]
        return [{}, {}]


def _trainer(pid: int, threads: list[spy.Thread]) -> spy.Thread | None:
    """The main thread, unless that runs none of the user's code, as in Ray, or only joins one."""
    main = spy.main_thread(pid, threads)
    stack = main.stack() if main else ()
    joins = any(f.function == "join" and f.file.endswith("threading.py") for f in stack[:2])
    if _call_in(stack) is not None or (_is_users(stack) and not joins):
        return main
    others = [t for t in threads if t is not main and t.os_thread_id and _is_users(t.stack())]
    return max(others[::-1], key=lambda t: _call_in(t.stack()) is not None, default=main)


def _is_users(stack: Stack) -> bool:
    return any(ownership(frame.file) == USER for frame in stack)


def _call_in(stack: Stack) -> int | None:
    """The index of the frame in which the thread may wait for its peers."""
    calls = [index for index, frame in enumerate(stack) if is_c10d_call(frame.function, frame.file)]
    setups = [index for index in calls if stack[index].function in SETUP_CALLS]
    if stack and is_backward(stack[0].file, stack[0].function):
        calls.append(0)
    return next(iter(setups[-1:] + calls), None)


def _threads_named(pid: int, pattern: bytes) -> Iterator[int]:
    for tid in procfs.numbers_in(f"{pid}/task"):
        if re.search(pattern, procfs.read(f"{procfs.task(pid, tid)}/comm")):
            yield tid


def _worker_wakeups(pid: int) -> int:
    """gloo's workers wake for each collective, even one that is too brief for a sample to show."""
    return sum(procfs.wakeups(pid, tid) for tid in _threads_named(pid, b"gloo_runloop"))


def _names_on_line(pid: int, stack: Stack) -> tuple[str, ...]:
    """Those names on a line of source that show a wait, as in `loss.item()`."""
    if not stack:
        return ()
    base = "root" if stack[0].file.startswith("/") else "cwd"
    lines = procfs.read_regular(f"{pid}/{base}/{stack[0].file}", MAX_SOURCE_BYTES).splitlines()
    line = b"".join(lines[stack[0].line - 1 : stack[0].line]).partition(b"#")[0]
    return tuple(sorted({name.decode() for name in _TELLING_NAMES.findall(line)}))
