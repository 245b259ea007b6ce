"""Which of an environment's values are secrets. They go to the agent, which masks them."""

from __future__ import annotations

import re
from typing import Mapping

MIN_CHARS, MAX_CHARS = 8, 4096
WORD = r"(?:token|secret|passw(?:or)?d|api[-_]?key|access[-_]?key|private[-_]?key|credentials?)"
_NAME = re.compile(rf"{WORD}$|_KEY$|_PASS$|WEBHOOK|SECRET", re.I)


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    values = (value for name, value in environment.items() if _NAME.search(name))
    return [value for value in values if MIN_CHARS <= len(value) <= MAX_CHARS]
