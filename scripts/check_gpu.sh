#!/usr/bin/env bash
# Builds, tests and benchmarks the operators on a GPU machine. Offline; needs only torch, nvcc and pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if [[ -z ${TORCH_CUDA_ARCH_LIST:-} ]]; then
  TORCH_CUDA_ARCH_LIST=$("$python" -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())')
fi
export TORCH_CUDA_ARCH_LIST NODULENET_OPS=compiled PYTHONPATH=$PWD

# Built apart from pyproject.toml, which needs a newer setuptools than such a machine may have.
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
ln -s "$PWD/setup.py" "$PWD/csrc" "$PWD/nodulenet" "$build"
(cd "$build" && "$python" setup.py --quiet build_ext --inplace)

"$python" -c 'from nodulenet.ops import library; assert library.CUDA, library.PROBLEMS["cuda"]'
"$python" -m pytest -q tests/ops -k cuda
"$python" scripts/benchmarks/ops.py --device cuda
