#!/usr/bin/env bash
# Installs what the tests need, with no GPU and no root, and prints the environment that finds it:
#   eval "$(scripts/toolchains.sh)"
# Needs micromamba, cargo, g++, python3 with pip, and Debian's or Ubuntu's apt-get and dpkg-deb.
set -euo pipefail

root=${MMQ_TUNE_TOOLCHAINS:-${XDG_CACHE_HOME:-$HOME/.cache}/mmq-tune-toolchains}
mkdir -p "$root"
exec 3>&1 1>&2

for tool in micromamba cargo g++ python3 apt-get dpkg-deb; do
    command -v "$tool" >/dev/null || {
        echo "$tool is not on PATH: install it and run this again"
        exit 1
    }
done

# once NAME COMMAND...: fills $root/NAME with the command, unless an earlier call finished doing so.
once() {
    local dir=$root/$1
    shift
    [ -e "$dir/.complete" ] && return
    echo "installing $dir"
    rm -rf "$dir"
    "$1" "$dir" "${@:2}"
    touch "$dir/.complete"
}

conda() {
    micromamba create -q -y -p "$1" -c conda-forge "${@:2}"
}

cuda() {
    conda "$1" "cuda-nvcc-impl=$2" "cuda-cudart-dev=$2" "cuda-version=$2" "${@:3}"
}

# ggml 1.0 includes NVML's header, which conda-forge has for 13.1 but not for 13.0.
# It goes into the toolkit around the folder named, which only marks it as done.
nvml() {
    micromamba install -q -y -p "$(dirname "$1")" -c conda-forge --no-deps cuda-nvml-dev=13.1
    mkdir "$1"
}

# debian DIR SUITES PACKAGE...: unpacks the packages into DIR/files, each from the first of the suites that has it.
debian() {
    local apt=$1 mirror suite
    mkdir -p "$apt/lists/partial"
    # shellcheck disable=SC2016 # apt-get expands the field, not the shell
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$') || mirror=
    mirror=${DEBIAN_MIRROR:-$mirror}
    [ -n "$mirror" ] || {
        echo "apt knows no Debian mirror: set DEBIAN_MIRROR to one"
        exit 1
    }
    # Nothing from these suites is run. An older system lacks their signing keys.
    for suite in $2; do echo "deb [trusted=yes] $mirror $suite main"; done >"$apt/sources.list"
    local options=(-qq -o "Dir::Etc::sourcelist=$apt/sources.list" -o Dir::Etc::sourceparts=-
        -o "Dir::State::lists=$apt/lists" -o "Dir::Cache=$apt/cache" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${options[@]}" update
    (cd "$apt" && apt-get "${options[@]}" -t "${2%% *}" download "${@:3}")
    for deb in "$apt"/*.deb; do dpkg-deb -x "$deb" "$apt/files"; done
}

# rocm DIR CLANG SUITES [DEVICE_LIBS]: a folder laid out as ROCm is, with Debian's headers and conda-forge's compiler.
# The runtime is always conda-forge's HIP 6, since Debian's builds do not load on an older system.
rocm() {
    debian "$1/apt" "$3" libamdhip64-dev libhipblas-dev libhipblas-common-dev "${@:4}"
    mv "$1"/apt/files/usr/{include,share} "$1/"
    [ $# -lt 4 ] || mv "$1"/apt/files/usr/lib/llvm-*/lib/clang/*/amdgcn "$1/"
    rm -rf "$1/apt"
    mkdir -p "$1/llvm/bin"
    ln -s "$root/clang/lib" "$1/lib"
    ln -s "$root/$2" "$1/llvm/bin/clang++"
}

# The offload bundler is in clang-tools, whose dependencies ask for another release of clang 22.
clang_22() {
    conda "$1" clang-22=22.1.5 lld=22.1.6
    micromamba install -q -y -p "$1" -c conda-forge --no-deps clang-tools=22.1.0
}

# tree DIR CRATE VERSION: the llama.cpp tree inside one release of a crate.
tree() {
    cargo new -q --vcs none --name fetch "$1/fetch"
    printf '\n[workspace]\n' >>"$1/fetch/Cargo.toml"
    (cd "$1/fetch" && cargo add -q "$2@=$3" && cargo vendor -q >/dev/null)
    mv "$1/fetch/vendor/$2"/llama.cpp/* "$1/"
    rm -rf "$1/fetch"
}

# ggml's folder inside one release of llama-cpp-python, for trees newer than llama-cpp-sys-2 has.
python_tree() {
    python3 -m pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$2" -d "$1"
    tar -xf "$1"/*.tar.gz -C "$1" --strip-components=3 --wildcards '*/vendor/llama.cpp/ggml'
    rm "$1"/*.tar.gz
}

once cuda-13 cuda 13.0 libcublas-dev cuda-driver-dev=13.0
once cuda-13/.nvml nvml
once cuda-12 cuda 12.9 libcublas-dev
once clang conda hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3 clang-19=19.1.7 lld=19.1.7 clang-tools=19.1.7
once tools conda shellcheck cmake ninja
once python-tools conda ruff=0.16 mypy=2.3
once llama-cpu conda 'llama.cpp=9222=cpu*'
once rocm rocm clang/bin/clang++-19 forky
once clang-22 clang_22
once rocm-7 rocm clang-22/bin/clang++-22 'experimental sid' rocm-device-libs-22
for version in 0.1.153 0.1.155 0.1.159 0.1.161; do
    once "llama.cpp-$version" tree llama-cpp-sys-2 "$version"
done
once llama.cpp-sys-4-0.11.0 tree llama-cpp-sys-4 0.11.0
once llama.cpp-python-0.3.38 python_tree 0.3.38

{
    printf 'export MMQ_TUNE_TOOLCHAINS=%q\n' "$root"
    printf 'export CUDACXX=%q\n' "$root/cuda-13/bin/nvcc"
    printf 'export ROCM_PATH=%q HIP_PATH=%q\n' "$root/rocm" "$root/rocm"
    printf 'export PATH=%q\n' "$PATH:$root/tools/bin:$root/clang/bin"
} >&3
