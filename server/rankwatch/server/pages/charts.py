"""Charts as SVG coordinates, on a canvas of 1000 by 100."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from rankwatch.server.records import Attempt, Incident, Sample

WIDTH, HEIGHT, HEADROOM = 1000, 100, 1.1
POINTS = 240


@dataclass
class Chart:
    points: str
    peak: str
    start: datetime
    end: datetime
    incidents: list[tuple[float, float, Incident]]
    restarts: list[tuple[float, Attempt]]


def _chart(
    series: list[tuple[datetime, float]],
    unit: Callable[[float], str],
    end: datetime | None = None,
    incidents: Iterable[Incident] = (),
    attempts: Iterable[Attempt] = (),
) -> Chart | None:
    if len(series) < 2:
        return None
    start, last = series[0][0], max(series[-1][0], end or series[-1][0])
    peak = max(value for _, value in series)

    def x(moment: datetime) -> float:
        share = (moment - start).total_seconds() / max((last - start).total_seconds(), 1e-3)
        return round(WIDTH * min(max(share, 0), 1), 1)

    line = " ".join(
        f"{x(at):g},{HEIGHT * (1 - value / HEADROOM / (peak or 1)):.0f}" for at, value in series
    )
    spans = [
        (min(x(each.began_at or each.opened_at), WIDTH - 4), x(each.resolved_at or last), each)
        for each in incidents
    ]
    return Chart(
        f"0,{HEIGHT + 2} {line} {x(series[-1][0]):g},{HEIGHT + 2}",
        unit(peak),
        start,
        last,
        [(left, round(max(right - left, 4), 1), incident) for left, right, incident in spans],
        [(x(attempt.started_at), attempt) for attempt in attempts if attempt.number > 1],
    )


def progress_chart(
    samples: list[Sample], end: datetime, incidents: list[Incident], attempts: list[Attempt]
) -> Chart | None:
    """Ops a second, as steps: a stall is a drop to zero."""
    series = []
    for before, after in pairwise(samples):
        done = after.most_ops - (before.most_ops if before.attempt == after.attempt else 0)
        rate = max(0, done) / max((after.at - before.at).total_seconds(), 0.5)
        series += [(before.at, rate), (after.at, rate)]
    return _chart(
        series, lambda rate: f"{rate:,.{0 if rate >= 10 else 1}f} ops/s", end, incidents, attempts
    )


def usage_chart(
    samples: list[Sample], value: Callable[[Sample], float | None], unit: Callable[[float], str]
) -> Chart | None:
    return _chart([(sample.at, value(sample) or 0) for sample in samples], unit)
