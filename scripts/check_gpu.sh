#!/usr/bin/env bash
# The whole product's check on a GPU, offline and on phantoms. A step that fails stops no other.
# Usage: scripts/check_gpu.sh [DEVICE], where DEVICE is cuda (the default) or cpu. The report goes to $OUT.
# PATIENCE=N allows N times as long, for each step and for the whole.
# It needs torch, nvcc, pytest, scipy, rich, ruamel.yaml, safetensors and pydantic, and no DICOM library.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} device=${1:-cuda} patience=${PATIENCE:-1}
limit=$((520 * patience))
report=${OUT:-$PWD/out}/check_$device.txt
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$(dirname "$report")" && : >"$report" || exit 2

# Built in a copy: the checkout's libraries may be in use, and pyproject.toml needs a newer setuptools than may be here.
cp -r setup.py csrc nodulenet configs scripts tests "$work"
printf '[pytest]\npythonpath = tests\naddopts = --import-mode=importlib\nmarkers =\n  slow\n  release\n' >"$work/pytest.ini"
cd "$work"
export PYTHONPATH=$work${PYTHONPATH:+:$PYTHONPATH} XDG_CACHE_HOME=$work/cache PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
summary=() status=0

step() {
  local name=$1 left=$((limit - SECONDS)) started=$SECONDS verdict=ok
  local allowed=$(($2 * patience < left ? $2 * patience : left))
  shift 2
  echo "== $name" | tee -a "$report"
  if ((left <= 0)); then
    verdict="FAILED: no time was left"
  else
    timeout -k 2 "$allowed" "$@" >>"$report" 2>&1 || verdict="FAILED with status $?"
  fi
  [[ $verdict == ok ]] || status=1
  summary+=("$name: $verdict ($((SECONDS - started)) s)")
}

if [[ $device == cuda && -z ${TORCH_CUDA_ARCH_LIST:-} ]]; then
  TORCH_CUDA_ARCH_LIST=$("$python" -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())')
  export TORCH_CUDA_ARCH_LIST
fi
rm -f nodulenet/ops/*.so
step "building the operators" 180 "$python" setup.py --quiet build_ext --inplace
step "loading them" 40 env NODULENET_OPS=compiled "$python" -m nodulenet info
step "the operators' tests" 120 "$python" -m pytest -q tests/ops -k "$device" -m "not (slow or release)"
step "the detector against the CPU" 90 "$python" scripts/check_device.py detector "$device"
for amp in off bf16 fp16; do
  step "training with amp=$amp" 90 "$python" -m nodulenet train --config configs/smoke.yaml -o "run-$amp" \
    "device=$device" "train.amp=$amp" "data.cache=$work/cache" train.steps=12 train.mine_every=6
done
step "DDP and its collectives" 60 "$python" scripts/check_device.py collectives "$device"
step "verify" 120 "$python" -m nodulenet verify --device "$device" \
  --backends fallback,torchscript,recompute,cuda,autocast-ops,autocast
step "a TorchScript export and its findings" 120 "$python" scripts/check_device.py export "$device"
step "a scan's time" 90 "$python" scripts/check_device.py timing "$device"
if [[ $device == cuda ]]; then
  for tool in memcheck racecheck; do
    step "the operators under $tool" 60 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
      --kernel-name kns=nodulenet --error-exitcode 1 "$python" scripts/check_device.py operators cuda
  done
else
  step "the operators, with no sanitizer" 60 "$python" scripts/check_device.py operators cpu
fi
[[ $device == cpu ]] && size=--tiny || size=
step "the operators' times" 90 "$python" scripts/benchmarks/ops.py --device "$device" $size

printf '%s\n' "== summary" "${summary[@]}" | tee -a "$report"
echo "The report is $report"
exit $status
