#!/usr/bin/env bash
# The checks that need an NVIDIA GPU with matrix cores, and so cannot run in CI.
#   scripts/gpu-checks.sh [MMQ_TUNE]
set -euo pipefail

binary=${1:-mmq-tune}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# expect RUN PATTERN: the run's report has a line that matches, and the run changes nothing.
expect() {
    grep -m1 -E "$2" "$work/$1/report.md"
    grep -q 'Nothing changes' "$work/$1/report.md"
}

# Upstream's static_asserts accept both rows. The first is faster than stock because it leaves half of its output
# unwritten; the second reads out of bounds.
"$binary" sweep --types q4_K --levers table --model Llama-3-8B --ubatch 64 --out "$work/gate" \
    --setting nthreads=128,I=128,stream_k=true --setting nthreads=256,I=64,stream_k=true
expect gate '128 threads, occupancy 1, I = 128.*unwritten'
expect gate '256 threads, occupancy 1, I = 64.*(crashed|wrote|NMSE|not finite)'

"$binary" sweep --types q4_K --null-test --out "$work/null"
expect null 'Noise floor'

echo "all GPU checks passed"
