"""Finds the few telling passages of a log, at memory speed and in bounded memory."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, MatchKind

CHUNK_BYTES = 4 << 20
BEFORE_BYTES, AFTER_BYTES = 400, 1200
MAX_SEQUEL_BYTES = 64 << 10
_COLOUR = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_STRAY = bytes(byte for byte in range(32) if byte not in b"\n\r\t")
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_NEWLINES = bytes.maketrans(b"\r", b"\n")


class Hit(NamedTuple):
    cue: str
    text: bytes
    """The chunk that the cue is in, with enough on both sides."""
    start: int
    offset: int
    """In the whole log."""

    @property
    def before(self) -> str:
        """The line up to the cue, which has its prefixes."""
        head = self.text[max(0, self.start - BEFORE_BYTES) : self.start]
        return head.rpartition(b"\n")[2].decode(errors="ignore")

    @property
    def rest(self) -> str:
        tail = self.text[self.start : self.start + AFTER_BYTES]
        return tail.partition(b"\n")[0].decode(errors="ignore")

    def sequel(self) -> Iterator[str]:
        """The lines after this one, as far as a traceback may reach."""
        start, limit = self.text.find(b"\n", self.start) + 1, self.start + MAX_SEQUEL_BYTES
        while 0 < start < min(limit, len(self.text)):
            end = self.text.find(b"\n", start, limit)
            line = self.text[start : min(start + AFTER_BYTES, end if end >= 0 else limit)]
            if line:
                yield line.decode(errors="ignore")
            start = end + 1


class Scanner:
    def __init__(self, cues: Iterable[str]) -> None:
        self._cues = list(dict.fromkeys(cues))
        self._automaton = BytesAhoCorasick(
            [cue.encode() for cue in self._cues], MatchKind.LeftmostLongest
        )
        self.size = 0

    def hits(self, source: io.BufferedReader) -> Iterator[Hit]:
        text, done, raw_tail = b"", 0, b""
        while True:
            chunk = source.read(CHUNK_BYTES)
            raw, raw_tail = raw_tail + chunk, b""
            if chunk and (escape := raw.rfind(b"\x1b", -32)) >= 0:  # It may be cut in half.
                raw, raw_tail = raw[:escape], raw[escape:]
            clean = (_COLOUR.sub(b"", raw) if b"\x1b" in raw else raw).translate(_NEWLINES, _STRAY)
            clean = clean.replace(_NO_BREAK_SPACE, b" ")  # A log copied from a web page has these.
            text += clean
            self.size += len(clean)
            end = max(done, len(text) - MAX_SEQUEL_BYTES) if chunk else len(text)
            for index, start, _ in self._automaton.find_matches_as_indexes(text):
                if done <= start < end:
                    yield Hit(self._cues[index], text, start, self.size - len(text) + start)
            if not chunk:
                return
            keep = max(0, end - BEFORE_BYTES)
            text, done = text[keep:], end - keep
