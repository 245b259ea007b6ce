"""Composes a node's reports, leaving out what the server has already been told."""

import math

from msgspec.structs import replace

from rankwatch.agent.census import Census
from rankwatch.agent.facts import facts_of
from rankwatch.agent.hardware import HardwareWatch
from rankwatch.agent.orders import SIMULTANEOUS_SECONDS, Orders
from rankwatch.agent.output import OutputDigest
from rankwatch.agent.rank import Rank
from rankwatch.agent.redaction import redact
from rankwatch.wire.messages import Dump, Report
from rankwatch.wire.observations import Ending, Inspection

MAX_ERROR_CHARS = 500
OUTPUT_SECONDS = 1.0


class Reports:
    def __init__(
        self, census: Census, output: OutputDigest, orders: Orders, hardware: HardwareWatch
    ) -> None:
        self._census, self._output, self._orders = census, output, orders
        self._hardware = hardware
        self._inspections: dict[int, Inspection] = {}
        self._dumps: list[Dump] = []
        self.start_over()

    def start_over(self) -> None:
        self._roster_version = self._output_version = self._hardware_version = -1
        self._has_sent_facts = False
        self._output_at = 0.0
        self._endings: dict[int, Ending] = {}
        self._unsent = set(self._inspections)

    def add(self, inspection: Inspection, dumps: list[str]) -> None:
        if inspection.changes >= 0:
            self._inspections[inspection.pid] = inspection
            self._unsent.add(inspection.pid)
        self._dumps += [Dump(dump_id, (inspection.stacks_alone(),)) for dump_id in dumps]

    def has_news(self) -> bool:
        return bool(self._unsent or self._dumps or self._new_endings())

    def _ending(self, rank: Rank, at: float) -> Ending:
        end, demise = rank.end, rank.demise
        blamed = self._output.blamed.get(rank.pid)
        codes = [demise.code, blamed, end.code if end else None]
        return Ending(
            gone=not rank.alive,
            code=next((code for code in codes if code is not None), None),
            error=redact(end.error)[:MAX_ERROR_CHARS] if end else "",
            frames=end.frames if end else (),
            last_seen=None if end else rank.tick.place,
            ordered=self._orders.explains_end(at, raised=bool(end and end.error)),
            dismissed=self._output.dismissed.get(rank.pid, math.inf) <= at + SIMULTANEOUS_SECONDS,
            first_to_fail=blamed is not None or rank.pid == self._census.root,
            preemptible=rank.preemptible,
            in_handler=bool(end and end.in_handler),
        )

    def _new_endings(self) -> dict[int, Ending]:
        ranks = self._census.ranks.values()
        endings = {r.pid: self._ending(r, r.ended_at) for r in ranks if r.ended_at is not None}
        return {pid: ending for pid, ending in endings.items() if self._endings.get(pid) != ending}

    def compose(self, now: float, troubled: bool) -> Report:
        census = self._census
        pids = frozenset(census.ranks)
        pulses = tuple(rank.pulse(now, pids) for rank in census.ranks.values())
        endings = self._new_endings()
        self._endings = {pid: e for pid, e in (self._endings | endings).items() if pid in pids}
        self._inspections = {pid: i for pid, i in self._inspections.items() if pid in pids}
        paces = tuple((rank.pid, rank.pace) for rank in census.ranks.values() if rank.pace)
        for rank in census.ranks.values():
            rank.pace = None
        output = None
        due = bool(endings or self._dumps) or (troubled and now - self._output_at >= OUTPUT_SECONDS)
        if due and self._output_version != self._output.version:
            output = self._output.lines(now)
            self._output_version, self._output_at = self._output.version, now
        if troubled or endings:
            self._hardware.read_kernel_log(now)
        hardware_version = self._hardware.version
        report = Report(
            facts=self._facts(),
            hardware=self._hardware.describe(
                now, [*pids, *(pid for r in census.ranks.values() for pid in r.family)]
            )
            if hardware_version != self._hardware_version
            else None,
            pulses=pulses,
            roster=census.roster() if census.version != self._roster_version else None,
            inspections=tuple(self._inspections[pid] for pid in self._unsent & pids),
            endings=tuple(
                (pid, replace(ending, age_seconds=now - (census.ranks[pid].ended_at or now)))
                for pid, ending in endings.items()
            ),
            paces=paces,
            output=output,
            dumps=tuple(self._dumps),
        )
        self._roster_version, self._unsent, self._dumps = census.version, set(), []
        self._hardware_version = hardware_version
        return report

    def _facts(self) -> dict[str, str] | None:
        joined = next((rank for rank in self._census.living() if rank.identity.groups), None)
        if self._has_sent_facts or joined is None:
            return None
        self._has_sent_facts = True
        return facts_of(joined.pid, joined.identity.torch)
