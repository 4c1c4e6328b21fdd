#!/usr/bin/env bash
# Runs scripts/slurm.sh on a private one-node Slurm, with replayed shards. Needs Debian's slurm-wlm.
#   scripts/slurm-test.sh MMQ_TUNE
set -euo pipefail

MMQ_TUNE=$(realpath "$1")
script=$(realpath "$(dirname "$0")/slurm.sh")
exhaustive=$(realpath "$(dirname "$0")/../tests/fixtures/h100-exhaustive.jsonl.zst")
work=$(mktemp -d)
export MMQ_TUNE SLURM_CONF=$work/slurm.conf SHARD_FLAGS=--time=5 PATH=$PATH:/usr/sbin
cd "$work"
mkdir state spool
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$((20000 + $$ % 5000 * 2))
SlurmdPort=$((20001 + $$ % 5000 * 2))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket=$work/munge.socket
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=node NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=node Default=YES State=UP
END

daemons=()
start() {
    "$@" >>daemons.log 2>&1 &
    daemons+=($!)
}
trap '[ $? = 0 ] || tail -n 20 daemons.log ./*/*.log || true; kill "${daemons[@]}"; wait; rm -rf "$work"' EXIT

# await COMMAND...: until it succeeds, for two minutes at most.
await() {
    for _ in $(seq 240); do
        "$@" && return
        sleep 0.5
    done
    echo "gave up waiting for: $*" >&2
    return 1
}
is_idle() { [ "$(sinfo -h -o %t 2>/dev/null)" = idle ]; }
is_empty() { [ -z "$(squeue -h)" ]; }

mungekey --create --keyfile=munge.key
start munged --foreground --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
    --pid-file="$work/munged.pid" --seed-file="$work/munge.seed"
await test -S munge.socket
start slurmctld -D
start slurmd -D -N node
await is_idle

flags=(--replay "$exhaustive" --types 'q4_K, q6_K, f16')
"$script" 4 "sharded run" "${flags[@]}"
"$script" 2 failed --replay --types q4_K,nonsense
"$MMQ_TUNE" sweep "${flags[@]}" --out whole >/dev/null
await is_empty

# A whole run also confirms the rules that its types share, so its figures may come from other samples.
for file in whole/*.{patch,cuh,rs}; do
    cmp "$file" "sharded run/${file#whole/}"
done
grep 'cannot open failed/shard-1' failed/merge.log
echo "the merged shards give the tables of the whole run"
