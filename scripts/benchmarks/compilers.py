"""The CPU kernels from several builds of the library, on one thread. Each has a process, and they take turns.

CXX=clang++ python setup.py build_ext --build-lib build/clang
python scripts/benchmarks/compilers.py nodulenet/ops/libnodulenet_cpu.so build/clang/nodulenet/ops/libnodulenet_cpu.so
"""

import argparse
import multiprocessing
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch

from nodulenet.allocator import keep_freed_memory

KERNELS = (
    "convolution",
    "weight gradient",
    "sampling",
    "LayerNorm",
    "LayerNorm backward",
    "ROIAlign",
    "ROIAlign backward",
    "NMS",
)


@cache
def calls(library: str) -> dict[str, Callable[[], object]]:
    keep_freed_memory()
    torch.ops.load_library(library)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ops = torch.ops.nodulenet
    maps = torch.randn(1, 40, 48, 56, 32).permute(0, 4, 1, 2, 3)
    rows, weight, kernel = torch.randn(16384, 32), torch.randn(32), torch.randn(3, 3, 3, 32, 32)
    _, offset, rstd = ops.layer_norm_forward(rows, weight, weight, 1e-5, 1, True)
    corners = 28 * torch.rand(3000, 3)
    rois = torch.cat([torch.zeros(3000, 1), corners, corners + 1 + 10 * torch.rand(3000, 3)], 1)[:128]
    pooled = ops.roi_align_3d_forward(maps, rois, 1.0, 7, 7, 7, 2, True)
    boxes = torch.cat([10 * corners, 10 * corners + 15], 1)
    scan = torch.zeros(100, 256, 256, dtype=torch.int16)
    places = [step * torch.arange(128.0)[None] for step in (0.4, 1.3, 1.3)]
    functions = (
        lambda: ops.conv_3x3x3(maps[:, :, :12], kernel, weight, True),
        lambda: ops.conv_3x3x3_weight_gradient(maps[:, :, :12], maps[:, :, 12:24]),
        lambda: ops.sample_grids(scan, *places),
        lambda: ops.layer_norm_forward(rows, weight, weight, 1e-5, 1, True),
        lambda: ops.layer_norm_backward(rows, rows, weight, weight, offset, rstd, 1, True, True),
        lambda: ops.roi_align_3d_forward(maps, rois, 1.0, 7, 7, 7, 2, True),
        lambda: ops.roi_align_3d_backward(pooled, rois, 1.0, 7, 7, 7, *maps.shape, 2, True, False),
        lambda: ops.nms_3d(boxes, 0.1),
    )
    return dict(zip(KERNELS, functions))


def seconds(library: str, kernel: str) -> float:
    return min(timeit.repeat(calls(library)[kernel], number=1, repeat=3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+")
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in args.libraries]
    ratios = []
    for kernel in KERNELS:
        rounds = [
            [process.submit(seconds, library, kernel).result() for process, library in zip(processes, args.libraries)]
            for _ in range(args.rounds)
        ]
        times = [min(own) for own in zip(*rounds)]
        ratios.append([each / times[0] for each in times])
        print(f"{kernel}: {1e3 * times[0]:.2f} ms; times the first:", *(f"{ratio:.2f}" for ratio in ratios[-1]))
    print("geometric mean:", *(f"{statistics.geometric_mean(own):.2f}" for own in zip(*ratios)))
    for process in processes:
        process.shutdown()
