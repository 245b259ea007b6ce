"""A bounded digest of what the job printed: its latest lines, and those that sound like trouble."""

import re
from collections.abc import Hashable
from dataclasses import dataclass

from rankwatch.agent.redaction import redact
from rankwatch.wire.observations import Line

MAX_LINE_BYTES = 1000
MAX_LINE_CHARS = 400
MAX_RECENT = 60
MAX_ALARMING = 60
MAX_LINES_PER_FEED = 2000

_ESCAPES = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))|[\x00-\x08\x0b-\x1f\x7f]"
)
_ALARMING = re.compile(
    rb"err|fail|warn|fatal|timed? ?out|xid|kill|abort|refus|cannot|unable|memory|signal"
)
_NUMBERS = re.compile(rb"\d+")
_LAUNCHER_BLAME = re.compile(rb"failed \(exitcode: (-?\d+)\) local_rank: \d+ \(pid: (\d+)\)")
_LAUNCHER_SIGNAL = re.compile(rb"(?:Sending process|Killing subprocess) (\d+)")


@dataclass
class _Seen:
    text: bytes
    at: float
    count: int
    pid: int


class OutputDigest:
    def __init__(self) -> None:
        self.version = 0
        self.blamed: dict[int, int] = {}
        """Exit codes by pid, of the ranks that torchrun reports as the first to fail."""
        self.dismissed: dict[int, float] = {}
        """When the launcher signalled each of the others."""
        self._recent: dict[bytes, _Seen] = {}
        self._alarming: dict[bytes, _Seen] = {}
        self._partial: dict[Hashable, _Seen] = {}

    def feed(self, stream: Hashable, data: bytes, now: float, pid: int = 0) -> None:
        begun = self._partial.pop(stream, None)
        *lines, rest = ((begun.text if begun else b"") + data).replace(b"\r", b"\n").split(b"\n")
        if rest:
            self._partial[stream] = _Seen(rest[:MAX_LINE_BYTES], now, 1, pid)
        if len(lines) > MAX_LINES_PER_FEED:
            early = lines[:-MAX_LINES_PER_FEED]
            lines[: len(early)] = filter(_is_alarming, dict.fromkeys(early))
        for line in lines:
            self._add(_ESCAPES.sub(b"", line[:MAX_LINE_BYTES]).strip(), now, pid)
        self.version += 1

    def _add(self, text: bytes, now: float, pid: int) -> None:
        if not text:
            return
        shape = _NUMBERS.sub(b"#", text)
        seen = self._recent.pop(shape, None) or self._alarming.get(shape)
        if seen is None:
            seen = _Seen(text, now, 0, pid)
            if _is_alarming(text):
                self._alarming[shape] = seen
                if len(self._alarming) > MAX_ALARMING:  # The first ones often tell the cause.
                    del self._alarming[list(self._alarming)[MAX_ALARMING // 3]]
        seen.text, seen.at, seen.pid = text, now, pid
        seen.count += 1
        self._recent[shape] = seen
        if len(self._recent) > MAX_RECENT:
            del self._recent[next(iter(self._recent))]
        if b"exitcode" in text and (blame := _LAUNCHER_BLAME.search(text)):
            self.blamed[int(blame[2])] = int(blame[1])
        elif b"process " in text and (signalled := _LAUNCHER_SIGNAL.search(text)):
            self.dismissed[int(signalled[1])] = now

    def lines(self, now: float) -> tuple[Line, ...]:
        older = [seen for shape, seen in self._alarming.items() if shape not in self._recent]
        kept = [*older, *self._recent.values(), *self._partial.values()]
        return tuple(
            Line(text[:MAX_LINE_CHARS], now - seen.at, seen.count, seen.pid)
            for seen in sorted(kept, key=lambda seen: seen.at)
            if (text := redact(_ESCAPES.sub(b"", seen.text).decode(errors="replace")).strip())
        )


def _is_alarming(line: bytes) -> bool:
    return _ALARMING.search(line[:MAX_LINE_BYTES].lower()) is not None
