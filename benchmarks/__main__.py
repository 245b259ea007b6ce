"""python -m benchmarks [NAME ...]. Run it on a machine that does nothing else."""

import contextlib
import sys
import tempfile
from pathlib import Path

from rig import Rig

from benchmarks import after_the_fact, job_side, server_side, soak, verdicts

TIMINGS = [*verdicts.ALL, *job_side.ALL, *server_side.ALL, *after_the_fact.ALL]
BY_NAME = {benchmark.__name__: benchmark for benchmark in (*TIMINGS, *soak.ALL)}

if unknown := set(sys.argv[1:]) - BY_NAME.keys():
    sys.exit(f"no benchmark {', '.join(unknown)}; there are: {', '.join(BY_NAME)}")
for benchmark in [BY_NAME[name] for name in sys.argv[1:]] or TIMINGS:
    print(f"\n{benchmark.__name__}", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Rig(Path(folder))) as rig:
        for what, figure in benchmark(rig):
            print(f"  {what:62} {figure}", flush=True)
