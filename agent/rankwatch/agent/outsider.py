"""Stands in for the probe of a rank that has none, with what its stacks alone can tell."""

import contextlib
import re
import time

from rankwatch.agent import procfs, spy
from rankwatch.agent.probe_link import Identity, Reading, Tick
from rankwatch.probe.frames import DDP_CALLS, P2P_CALLS, SETUP_CALLS, is_backward, is_c10d_call
from rankwatch.probe.groups import DEFAULT_TIMEOUT_SECONDS
from rankwatch.probe.line import ASK_OPS
from rankwatch.wire.observations import Group, Op, Stack

GROUP = "default"
GLOO_TIMEOUT_SECONDS = 1800.0
MAX_SOURCE_BYTES = 4 << 20
# A thread that is stuck in one call on gloo does not wake. One that returns to it each step does.
WAKEUPS_OF_PROGRESS = 3
_TELLING_NAMES = re.compile(
    rb"(?<=\.)(?:item|cpu|tolist|numpy|_cuda_synchronize|synchronize|wait|get)(?=\()|(?:\bos|store)(?=\.)"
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
        self._wakeups = 0

    def sample(self) -> None:
        """This blocks for as long as py-spy takes."""
        try:
            threads = spy.dump(self.pid)
        except spy.SpyError as error:
            self.trouble, self.reading = str(error), None
            return
        main = spy.trainer(self.pid, threads)
        stack, now = main.stack() if main else (), time.monotonic()
        wakeups, on_gpu = procfs.wakeups(self.pid, self.pid), uses_gpu(self.pid)
        call = _call_in(stack)
        first, tick = not self.tick.at, self.tick
        moved = stack != self._stack and not first
        restless = not first and not on_gpu and wakeups - self._wakeups >= WAKEUPS_OF_PROGRESS
        # Moving between lines is progress only if a call of torch.distributed is left or entered.
        changed = (call is not None and (moved or restless)) or (
            moved and _call_in(self._stack) is not None
        )
        changes = tick.changes + changed
        if changed:
            self.reading = None
        elif self.reading is None or moved:
            names = _names_on_line(self.pid, stack)
            op = None if call is None else self._op(stack, call)
            self.reading = Reading(ASK_OPS.decode(), changes, [], op, names, names, 0, "", 0, None)
        self.tick = Tick(
            now,
            changes,
            now if changed else tick.changed_at,
            now if moved else tick.moved_at,
            (),
            None,
        )
        self._stack, self._wakeups, self.trouble = stack, wakeups, ""
        self._settle_identity(stack[call].function if call is not None else "", on_gpu)

    def _settle_identity(self, call: str, on_gpu: bool) -> None:
        rank, size = self.identity.rank, self.identity.world_size
        if call == "init_process_group":
            self.identity = Identity(rank, size, "joining", self.identity.master)
        elif call or self.identity.phase != "starting" or _has_backend_threads(self.pid):
            timeout = DEFAULT_TIMEOUT_SECONDS if on_gpu else GLOO_TIMEOUT_SECONDS
            group = Group(GROUP, GROUP, "nccl" if on_gpu else "gloo", ((0, size, 1),), timeout)
            self.identity = Identity(rank, size, "joined", self.identity.master, groups=(group,))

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
            main = spy.trainer(self.pid, spy.dump(self.pid, with_locals=True))
            if main and len(frames := main.frames[index : index + 2]) == 2:
                return [
                    {each.name: each.repr or "" for each in frame.locals or ()} for frame in frames
                ]
        return [{}, {}]


def _call_in(stack: Stack) -> int | None:
    """The index of the frame in which the thread may wait for its peers."""
    calls = [index for index, frame in enumerate(stack) if is_c10d_call(frame.function, frame.file)]
    setups = [index for index in calls if stack[index].function in SETUP_CALLS]
    if stack and is_backward(stack[0].file, stack[0].function):
        calls.append(0)
    return next(iter(setups[-1:] + calls), None)


def _has_backend_threads(pid: int) -> bool:
    names = (
        procfs.read(f"{procfs.task(pid, tid)}/comm") for tid in procfs.numbers_in(f"{pid}/task")
    )
    return any(b"gloo" in name or b"nccl" in name for name in names)


def _names_on_line(pid: int, stack: Stack) -> tuple[str, ...]:
    """Those names on a line of source that show a wait, as in `loss.item()`."""
    if not stack:
        return ()
    base = "root" if stack[0].file.startswith("/") else "cwd"
    lines = procfs.read_regular(f"{pid}/{base}/{stack[0].file}", MAX_SOURCE_BYTES).splitlines()
    line = b"".join(lines[stack[0].line - 1 : stack[0].line]).partition(b"#")[0]
    return tuple(sorted({name.decode() for name in _TELLING_NAMES.findall(line)}))
