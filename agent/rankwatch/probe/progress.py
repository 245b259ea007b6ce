"""Sampling: whether this rank advances, and how much of its time it waits for others."""

from __future__ import annotations

import collections
from types import FrameType
from typing import Any

from . import frames
from .groups import Group
from .recorder import Recorder

COUNT_SECONDS = 1.0
# gloo can leave an idle group's "completed" behind its "enqueued" for good.
STALE_STATUS_SECONDS = 10.0
BLOCK_SECONDS = 4.0
BLOCK_CHANGES = 8
BLOCK_LINES = 6


class Progress:
    def __init__(self, now: float) -> None:
        self.changes = 0
        self.changed_at = self.moved_at = now
        self.counters: list[int] = []
        self.status: list[tuple[bytes, bytes]] = []
        self.status_at: dict[int, float] = {}
        self.counted_at = self.status_changed_at = 0.0
        self.call = ""
        self.place: tuple[str, int, str] | None = None
        self.instruction = (0, 0)
        self.offsets: set[int] = set()
        self.peers: set[int] = set()
        self._start_block(now)

    def _start_block(self, now: float) -> None:
        self.block_at, self.block_changes = now, self.changes
        self.samples = self.waits = 0
        self.joined_early = False
        self.lines: collections.Counter[tuple[str, int, str]] = collections.Counter()

    def note_change(self, now: float) -> None:
        self.changes += 1
        self.changed_at = now

    def sample(
        self, now: float, stack: list[FrameType], call: str, recorder: Recorder | None
    ) -> None:
        status = recorder.status() if recorder else []
        if status != self.status or call != self.call:
            self.note_change(now)
        if status != self.status:
            self.status_changed_at = now
            for index, pair in enumerate(status):
                if self.status[index : index + 1] != [pair]:
                    self.status_at[index] = now
        self.status, self.call = status, call
        if not stack:
            return
        instruction = id(stack[0].f_code), stack[0].f_lasti
        if instruction != self.instruction:
            self.instruction, self.moved_at = instruction, now
        self.samples += 1
        self.place = frames.own_place(stack)
        # With no recorder, DDP's wait for its gradients shows only as time in the backward pass.
        in_backward = not status and frames.is_backward(*frames.place(stack[0])[::2])
        if (
            call
            or in_backward
            or any(
                completed != enqueued and now - self.status_at[index] < STALE_STATUS_SECONDS
                for index, (completed, enqueued) in enumerate(status)
            )
        ):
            self.waits += 1
            self.joined_early = self.joined_early or frames.has_joined_early(stack)
        else:
            self.lines[self.place] += 1

    def count(self, now: float, groups: list[Group], recorder: Recorder | None) -> None:
        """Each counter costs a hand-over of the GIL, so they are read sparingly."""
        explained = self.status_changed_at > self.counted_at
        if self.status_changed_at == now and now - self.counted_at < COUNT_SECONDS:
            return
        counters = [group.count() for group in groups]
        if counters != self.counters and not explained:
            self.note_change(now)
        self.counters, self.counted_at = counters, now
        # Without sends and receives, the two kinds of counter keep their distance.
        if recorder and self.status and len(self.offsets) < 3 and recorder.status() == self.status:
            self.offsets.add(sum(counters) - sum(int(pair[1]) for pair in self.status))

    def block(self, now: float) -> dict[str, Any] | None:
        """The samples since the last block, once they span several steps."""
        if now - self.block_at < BLOCK_SECONDS or self.changes - self.block_changes < BLOCK_CHANGES:
            return None
        block = {
            "samples": self.samples,
            "waits": self.waits,
            "lines": self.lines.most_common(BLOCK_LINES),
            "joined_early": self.joined_early,
            "p2p": len(self.offsets) > 2 or bool(self.peers),
            "peers": sorted(self.peers),
        }
        self.offsets.clear()
        self._start_block(now)
        return block
