#!/usr/bin/env bash
# Installs mmq-tune as a user would, removes its sources, and runs the replay from an empty folder.
#   scripts/install-test.sh git|package [FLAGS OF CARGO INSTALL...]
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source" "$work/empty"
# The dependencies that are built already need not be built again.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR

if [ "$1" = git ]; then
    git clone -q . "$work/source"
    from=(--git "file://$work/source" mmq-tune)
else
    cargo package -q --locked --allow-dirty --no-verify --target-dir "$work"
    tar -xf "$work"/package/mmq-tune-*.crate -C "$work/source" --strip-components=1
    [ ! -e "$work/source/generated/sm_90" ]
    from=(--path "$work/source")
fi
cargo install -q --locked --root "$work" "${from[@]}" "${@:2}"
rm -rf "$work/source"

cd "$work/empty"
"$work/bin/mmq-tune" sweep --replay --types q4_K --model Qwen3-30B-A3B --ubatch 64
[ -s generated/sm_90/moe.patch ]
