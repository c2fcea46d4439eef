"""One cold process, timed stage by stage as JSON. It uses only released names, so that it runs in any checkout."""

import gc
import json
import os
import sys
import time
from importlib import import_module

sys.path.insert(0, os.getcwd())
seconds = {}


def timed(stage, call):
    started = time.perf_counter()
    result = call()
    seconds[stage] = time.perf_counter() - started
    return result


if __name__ == "__main__":
    from nodulenet.allocator import keep_freed_memory

    keep_freed_memory(450 << 20)  # as the command does
    gc.disable()
    timed("importing torch", lambda: import_module("torch"))
    detector = timed(
        "our imports, and loading the model", lambda: import_module("nodulenet").Detector.load(device="cpu")
    )
    gc.freeze()
    gc.enable()
    scan = timed("reading, with the reader's imports", lambda: import_module("nodulenet").read_scan(sys.argv[1]))
    for stage in ("the first call, over a warm one", "a warm call", "a warm call"):
        timed(stage, lambda: detector(scan))
    seconds["the first call, over a warm one"] -= seconds["a warm call"]
    print(json.dumps(seconds), flush=True)
    os._exit(0)
