"""Prints, in nanoseconds, the times of Jupyter on this machine: a cold start until
the first cell returns, and then each of a number of trivial cells."""

import json
import sys
import time
from subprocess import DEVNULL

from jupyter_client import KernelManager

began = time.perf_counter_ns()
manager = KernelManager()
manager.start_kernel(stderr=DEVNULL)
client = manager.client()
client.start_channels()
# wait_for_ready sleeps, which would pad the start.
client.execute("1 + 1", reply=True, timeout=60)
start = time.perf_counter_ns() - began

client.wait_for_ready(timeout=60)
cells: list[int] = []
for _ in range(int(sys.argv[1])):
    began = time.perf_counter_ns()
    client.execute_interactive("1 + 1", output_hook=lambda message: None, timeout=60)
    cells.append(time.perf_counter_ns() - began)
client.stop_channels()
manager.shutdown_kernel(now=True)
print(json.dumps({"start": start, "cells": cells}))
