#!/usr/bin/env bash
# Cross-compiles the CPU kernels for aarch64 on Debian 12, and runs their tests under emulation.
# It needs: apt install g++-aarch64-linux-gnu qemu-user. It fetches an Arm Python and torch into build/aarch64.
set -euo pipefail
cd "$(dirname "$0")/.."
work=${WORK:-$PWD/build/aarch64}

if [[ ! -e $work/site/scipy ]]; then
  mkdir -p "$work"/{state/lists/partial,cache/archives/partial,root} && touch "$work/status"
  apt=(apt-get -qq -y -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o "Dir::State=$work/state"
    -o "Dir::State::status=$work/status" -o "Dir::Cache=$work/cache" --no-install-recommends)
  "${apt[@]}" update
  "${apt[@]}" install --download-only python3.11 libstdc++6
  for package in "$work"/cache/archives/*.deb; do dpkg -x "$package" "$work/root"; done
  pip=("${PYTHON:-python3}" -m pip install --quiet --only-binary=:all: --platform manylinux_2_28_aarch64
    --platform manylinux2014_aarch64 --python-version 3.11 --target "$work/site")
  "${pip[@]}" --no-deps torch==2.10.0 # pip would ask for this machine's CUDA libraries.
  "${pip[@]}" pytest numpy scipy typing_extensions sympy filelock fsspec jinja2 networkx
fi

rm -rf "$work/source" && mkdir "$work/source"
git ls-files nodulenet tests csrc pyproject.toml | tar -cf - -T - | tar -xf - -C "$work/source"
cd "$work/source"
aarch64-linux-gnu-g++ -std=c++17 -O3 -shared -fPIC -fno-tree-vectorize -fno-math-errno -Wno-psabi \
  -DTORCH_TARGET_VERSION=0x020a000000000000 "-I$work/site/torch/include" csrc/schemas.cpp csrc/cpu/backend.cpp \
  "-L$work/site/torch/lib" -ltorch_cpu -o nodulenet/ops/libnodulenet_cpu.so
OMP_NUM_THREADS=1 NODULENET_OPS=compiled PYTHONHOME=$work/root/usr PYTHONPATH=$work/site:. \
  qemu-aarch64 -cpu neoverse-n1 -L "$work/root" "$work/root/usr/bin/python3.11" -m pytest -q -W ignore -m "not (slow or release)" \
  -k "not cuda and not fallback" tests/ops/test_{roi_align,layer_norm,nms,inference_kernels}.py
