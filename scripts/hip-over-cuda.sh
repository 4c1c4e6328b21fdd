#!/usr/bin/env bash
# On an NVIDIA card, times the same points through the CUDA back end and through the HIP back end over a
# library that forwards to CUDA, and fails if they disagree.
#   scripts/hip-over-cuda.sh MMQ_TUNE    where MMQ_TUNE is a binary built with --features hip
set -euo pipefail

binary=${1:?pass an mmq-tune built with --features hip}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
nvcc=$(command -v "${CUDACXX:-nvcc}")
toolkit=$(dirname "$(dirname "$(realpath "$nvcc")")")

# The binary asks for each symbol in the version that ROCm's library gives it.
cat >"$work/versions" <<'VERSIONS'
hip_4.2 { global: hipGet*; hipRuntime*; hipSet*; hipEvent*; hipStreamSynchronize; };
hip_4.3 { global: hipGraph*; hipStream*Capture; };
VERSIONS
soname=$(readelf -d "$binary" | grep -o 'libamdhip64[^]]*')
"$nvcc" -shared -cudart=shared -Xcompiler=-fPIC "$(dirname "$0")/../tests/all/toolchain/support/hip_over_cuda.cpp" \
    "-Xlinker=--version-script=$work/versions,-soname=$soname" -o "$work/$soname"
export LD_LIBRARY_PATH=$work:$toolkit/lib64:$toolkit/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

for runtime in cuda hip; do
    MMQ_TUNE_RUNTIME=$runtime "$binary" sweep --spec quick --null-test --out "$work/$runtime"
done

# Column 11 of results.csv is stock's time.
paste -d, <(cut -d, -f11 "$work/cuda/results.csv") <(cut -d, -f11 "$work/hip/results.csv") | awk -F, '
    NR > 1 { d = log($2 / $1); sum += d; if (d * d > worst * worst) worst = d; n++ }
    END {
        printf "%d points: HIP over CUDA is %.4f in the geometric mean, %.4f at the furthest\n", n, exp(sum / n), exp(worst)
        exit !(n > 0 && (sum / n) ^ 2 < 0.01 ^ 2)
    }'
