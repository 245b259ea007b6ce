"""How a rank ended, in words, and the next step that follows from it."""

import signal

from rankwatch.diagnosis import places
from rankwatch.diagnosis.known_messages import recognise
from rankwatch.diagnosis.verdict import Suspect
from rankwatch.wire.observations import Ending

STOP_CODES = {
    code for n in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM) for code in (-n, 128 + n)
}


def signature(ending: Ending) -> object:
    """Equal for ranks that ended alike."""
    return ending.error.partition(":")[0] or ending.code, places.site(ending.frames)


def is_interrupted(ending: Ending) -> bool:
    return ending.error.startswith("KeyboardInterrupt")


def how(ending: Ending) -> str:
    site = places.site(ending.frames)
    at = site and f" at {site}"
    if ending.error:
        return f"raised {ending.error.partition(':')[0]}{at}"
    if (
        ending.code is not None
        and ending.code < 0
        and not (ending.frames and ending.code in STOP_CODES)
    ):
        return f"was killed by {_signal_name(-ending.code)}"
    if ending.code is not None and ending.code >= 0:
        return f"exited with code {ending.code}{at}"
    return f"exited{at}" if ending.frames or ending.gone else "left the process group"


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def advice_on(ending: Ending, node: str) -> tuple[str, Suspect]:
    site = places.site(ending.frames) or "that line"
    if (
        ending.code
        and ending.code > 0
        and not ending.frames
        and not ending.error
        and ending.code not in STOP_CODES
    ):
        return "Read that rank's own output. The other ranks were only ended after it.", "unknown"
    if is_interrupted(ending) or (ending.code in STOP_CODES and not ending.frames):
        return (
            f"Find out who sent the signal on {node}: a scheduler, an eviction or a person.",
            "environment",
        )
    if ending.error:
        known = recognise(ending.error)
        return (known.remedy, known.suspect) if known else (f"Fix the exception at {site}.", "code")
    if ending.code == -signal.SIGKILL:
        return (
            "SIGKILL most often comes from the out-of-memory killer: check `dmesg` on "
            f"{node} and the job's memory limit.",
            "environment",
        )
    if ending.code is not None and ending.code < 0 and not ending.frames:
        return "Native code crashed. Run with PYTHONFAULTHANDLER=1 to get its line.", "unknown"
    if ending.code:
        return (
            f"See why only this rank exits at {site}. Ranks must agree before one gives up.",
            "code",
        )
    return (
        "This rank finished before the others. Give all ranks the same number of steps, "
        "and have them agree on when to stop.",
        "code",
    )
