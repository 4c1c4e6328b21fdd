#!/usr/bin/env bash
# Submits a sweep as a Slurm job array, and a job that merges the shards once all have ended.
#   scripts/slurm.sh SHARDS OUT [FLAGS OF SWEEP...]
# OUT must be on a file system that the nodes share. The same command again resumes the shards that did not finish.
#   MMQ_TUNE      the binary [default: mmq-tune]
#   SHARD_FLAGS   sbatch's flags for a shard [default: --gpus=1 --cpus-per-task=16 --time=60]
#   MERGE_FLAGS   sbatch's flags for the merge [default: --time=5]
# sbatch itself reads SBATCH_PARTITION, SBATCH_ACCOUNT and the like.
set -euo pipefail

case ${1:-} in
--shard)
    exec "$2" sweep "${@:4}" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" --out "$3/shard-$SLURM_ARRAY_TASK_ID"
    ;;
--merge)
    runs=()
    for ((index = 1; index <= $4; index++)); do runs+=("$3/shard-$index"); done
    exec "$2" merge "${runs[@]}" --out "$3"
    ;;
esac

if [[ $# -lt 2 || ! $1 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 SHARDS OUT [FLAGS OF SWEEP...]" >&2
    exit 2
fi
binary=$(command -v "${MMQ_TUNE:-mmq-tune}") || {
    echo "${MMQ_TUNE:-mmq-tune} is not on PATH; set MMQ_TUNE to the binary" >&2
    exit 1
}
read -ra shard_flags <<<"${SHARD_FLAGS---gpus=1 --cpus-per-task=16 --time=60}"
read -ra merge_flags <<<"${MERGE_FLAGS---time=5}"
mkdir -p "$2"
logs=${2//%/%%}

shards=$(sbatch --parsable --job-name=mmq-tune --array="1-$1" --output="$logs/shard-%a.log" "${shard_flags[@]}" \
    "$0" --shard "$binary" "$2" "${@:3}")
# After a shard that failed, the merge runs all the same, and names it.
merge=$(sbatch --parsable --job-name=mmq-tune-merge --dependency="afterany:${shards%%;*}" --output="$logs/merge.log" \
    "${merge_flags[@]}" "$0" --merge "$binary" "$2" "$1")
echo "shards: job ${shards%%;*}; merge: job ${merge%%;*}; the report will be $2/report.md"
