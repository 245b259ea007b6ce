"""Prints how long the probe finds the main thread inside one call: in a loop, and then at rest."""

import statistics
import sys
import threading
import time
from time import sleep as synchronize

from rankwatch.probe.device_wait import DeviceWait
from rankwatch.probe.frames import current, names_near

wait = DeviceWait()


def look(found, stop):
    while not stop.wait(0.2):
        frame = current()[threading.main_thread().ident]
        found.append(wait.seconds(frame, names_near(frame)[0], time.monotonic()))


for calls in 2000, 1:
    found, stop = [], threading.Event()
    looker = threading.Thread(target=look, args=(found, stop))
    looker.start()
    for _ in range(calls):
        synchronize(2 / calls)
    stop.set()
    looker.join()
    print(statistics.median(found))
wait.seconds(sys._getframe(), ["item"], 0)  # Python must end cleanly with a call queued.
