"""`rankwatch explain`, beside torchfrtrace."""

import contextlib
import json
import pickle
import sys
import time
from pathlib import Path

from logs import CASES
from rig import RANKWATCH
from test_explain import entry

from benchmarks.measuring import mebibytes, spread, timed

RANKS, ENTRIES = 1024, 500


def _explain(rig, path, peaks):
    with (rig.folder / "verdict").open("wb") as verdict:
        process = rig.start([RANKWATCH, "explain", "--json", path], stdout=verdict)
    while process.poll() is None:
        with contextlib.suppress(TypeError):  # It has just ended.
            peaks.append(mebibytes(process.pid, "VmHWM"))
        time.sleep(0.01)
    return json.loads((rig.folder / "verdict").read_text())["culprits"]


def logs(rig):
    plain = "".join(
        f"[rank{n % 64}]: step {n} loss {1 / (n + 1):.6f} time 0.31 s, no errors, timeout 600\n"
        for n in range(100_000)
    )
    shapes = {
        "plain": plain,
        "as one line": plain.replace("\n", " "),
        "coloured, with progress bars": plain.replace("loss", "\x1b[32mloss\x1b[0m").replace(
            "\n", "\r"
        ),
    }
    for shape, block in shapes.items():
        with (rig.folder / "log").open("w") as log:
            log.writelines([block] * 60 + [CASES["ops_differ"][0]])
        size, peaks = (rig.folder / "log").stat().st_size / 1e6, []
        rates = [
            size
            / timed(
                lambda peaks=peaks: _explain(rig, "log", peaks) == [0] or sys.exit("wrong verdict")
            )
            for _ in range(3)
        ]
        yield f"{size:.0f} MB, {shape}", f"{spread(rates, 'MB/s', 0)}, in {max(peaks):.0f} MiB"


def dumps(rig):
    (rig.folder / "dumps").mkdir()
    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(RANKS)))}}
    more = {
        "op_id": 0,
        "is_p2p": False,
        "output_sizes": [[8]],
        "output_dtypes": ["Float"],
        "time_created_ns": 1,
        "timeout_ms": 600_000,
    }
    entries = [entry(seq, done=seq < ENTRIES, **more) for seq in range(1, ENTRIES + 1)]
    for rank in range(RANKS):
        dump = {
            "version": "2.10",
            "pg_config": config,
            "pg_status": {},
            "entries": entries[:-1] if rank == 777 else entries,
        }
        (rig.folder / f"dumps/trace_{rank}").write_bytes(pickle.dumps(dump))
    yield (
        f"{RANKS:,} dumps of {ENTRIES} entries",
        spread(
            [
                timed(lambda: _explain(rig, "dumps", []) == [777] or sys.exit("wrong verdict"))
                for _ in range(3)
            ]
        ),
    )
    peer = rig.start(
        [Path(sys.executable).with_name("torchfrtrace"), "dumps", "--prefix", "trace_"]
    )
    seconds = timed(lambda: peer.wait(900))
    yield (
        "the same with torchfrtrace",
        f"{seconds:.1f} s" if peer.returncode == 0 else f"failed: {rig.output()[-300:]}",
    )


ALL = [logs, dumps]
