"""How ranks, durations and sizes are written, the same in every verdict and page."""

from collections.abc import Collection, Iterable

from rankwatch.probe.groups import runs_of

MAX_RUNS = 8
MAX_NAMES = 4


def rank_list(ranks: Iterable[int]) -> str:
    """`0-3,8`, or `0,8..120` for a stride."""
    numbers = sorted(ranks)
    parts: list[str] = []
    shown = 0
    while shown < len(numbers) and len(parts) < MAX_RUNS:
        run = range(*runs_of(numbers[shown:], limit=1)[0])
        if run.step == 1 and len(run) > 1:
            parts.append(f"{run[0]}-{run[-1]}")
        elif len(run) > 4:
            parts.append(f"{run[0]},{run[1]}..{run[-1]}")
        else:
            parts.append(str(run[0]))
            run = run[:1]
        shown += len(run)
    more = f" and {len(numbers) - shown:,} more" if shown < len(numbers) else ""
    return ",".join(parts) + more


def ranks_text(ranks: Collection[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {rank_list(ranks)}"


def agree(subjects: Collection[object], singular: str, plural: str) -> str:
    return singular if len(subjects) == 1 else plural


def names_text(names: Iterable[str]) -> str:
    unique = sorted(set(names) - {""})
    more = f" and {len(unique) - MAX_NAMES:,} more" if len(unique) > MAX_NAMES else ""
    return ", ".join(unique[:MAX_NAMES]) + more


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(min(max(0, seconds), 1e9)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} days"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {rest} s".removesuffix(" 0 s") if minutes else f"{rest} s"


def byte_rate(per_second: float) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6):
        if per_second >= size:
            return f"{per_second / size:.1f} {unit}/s"
    return f"{per_second / 1e3:.0f} kB/s"


def printable(text: str) -> str:
    """A job's text can reach a terminal, so it must hold no control characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
