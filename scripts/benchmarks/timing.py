"""Timing rivals in one run."""

import statistics
import time
from collections.abc import Callable

import torch


def median_seconds(rivals: dict[str, Callable[[], object]], rounds: int = 7, at_least: float = 0.1) -> dict[str, float]:
    """Rivals take turns, so that a machine's changes of speed touch them all alike."""

    def timed(call: Callable[[], object], repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / repeats

    repeats = {name: max(1, int(at_least / min(timed(call, 1) for _ in range(2)))) for name, call in rivals.items()}
    samples = [{name: timed(call, repeats[name]) for name, call in rivals.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in rivals}
