"""play.py NAME JOBS RANKS SECONDS STALL_AT plays synthetic jobs, and prints when one stalled."""

import asyncio
import gc
import os
import resource
import sys
import time

import uvloop

from rankwatch.simulation.faults import Fault
from rankwatch.simulation.plan import plan_for
from rankwatch.simulation.player import Player
from rankwatch.wire.messages import Settings


async def main(name, jobs, ranks, seconds, stall_at):
    fault = Fault("blocked", frozenset({ranks // 2}), stall_at) if stall_at else Fault()
    players = [
        Player(plan_for(ranks), fault, name, Settings(5), lambda _: None) for _ in range(jobs)
    ]
    server = os.environ["RANKWATCH_SERVER"], os.environ["RANKWATCH_TOKEN"]
    playing = asyncio.gather(*(player.play(*server, seconds) for player in players))
    track = players[0].timeline.tracks[ranks // 2]
    while stall_at and track.struck_at == float("inf") and not playing.done():
        await asyncio.sleep(0.2)
    print(time.time() - time.monotonic() + players[0].started_at + track.struck_at, flush=True)
    await playing


resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
gc.disable()
uvloop.run(main(sys.argv[1], *map(int, sys.argv[2:])))
