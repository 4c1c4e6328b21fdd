#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to the test binary, such as a filter.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=$(scripts/toolchains.sh)
eval "$environment"
cargo test --locked --features hip -- "$@"
