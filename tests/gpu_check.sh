#!/usr/bin/env bash
# Builds for the card at hand, then runs the tests, compute-sanitizer and a short benchmark. Results go to the folder $1.
# The time limits add up to less than 8 minutes. Every step runs, and the exit status says whether all passed.
set -uo pipefail
out=$1
python=${PYTHON:-python3}
status=0
mkdir -p "$out"
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1

step() {
  local name=$1 seconds=$2
  shift 2
  timeout -s INT -k 5 "$seconds" "$@" >"$out/$name.log" 2>&1
  local code=$?
  echo "$name: exit status $code after $SECONDS s: $(tail -n 1 "$out/$name.log")"
  return $code
}

MMD_CUDA_ARCHS=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null) || {
  echo "gpu-check needs a GPU that PyTorch can use; without one, run make test" >&2
  exit 1
}
export MMD_CUDA_ARCHS
step build 70 "$python" setup.py build_ext --inplace --force || exit 1

# Without the caching allocator, each tensor has bounds of its own.
sanitizers=()
for tool in memcheck racecheck; do
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "$tool" 230 compute-sanitizer --tool "$tool" --error-exitcode 1 \
    --kernel-name regex='mmd|streamed|make_falls|contract|make_matrix' \
    "$python" -m tests.small_cases &
  sanitizers+=($!)
done
step tests 230 "$python" -m pytest -q --tb=short --durations=20 -n auto --maxprocesses 12 --dist worksteal --ignore tests/test_without_gpu.py \
  --ignore tests/test_examples.py --ignore tests/test_bench.py --ignore tests/test_migrating.py || status=1
for job in "${sanitizers[@]}"; do wait "$job" || status=1; done

step bench 160 "$python" -m bench --budget 120 --out "$out/bench" || status=1
tar -czf "$out/bench.tar.gz" -C "$out" bench && rm -r "${out:?}/bench"
exit $status
