"""For how long a rank may stand still before that is unusual for it."""

from collections import deque

MIN_SECONDS = 1.0
MARGIN = 1.5
REPEATS = 3
RECENT_IN_PAUSES = 30


class Habit:
    """A pause is usual once it has come three times within thirty times its own length.

    So the long steps of a job are usual, and its start-up or an hourly checkpoint is not.
    """

    def __init__(self, limit_seconds: float) -> None:
        self._limit = max(MIN_SECONDS, limit_seconds)
        self._pauses: deque[tuple[float, float]] = deque(maxlen=32)

    def note(self, ended_at: float, seconds: float) -> None:
        if seconds * MARGIN > MIN_SECONDS:
            self._pauses.append((ended_at, seconds))

    def threshold(self, stood_still_at: float) -> float:
        recent = sorted(
            seconds
            for ended_at, seconds in self._pauses
            if stood_still_at - ended_at < RECENT_IN_PAUSES * seconds
        )
        usual = recent[-REPEATS] if len(recent) >= REPEATS else 0
        return min(max(MIN_SECONDS, MARGIN * usual), self._limit)
