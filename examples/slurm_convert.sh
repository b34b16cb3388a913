#!/usr/bin/env bash
# Convert on a SLURM cluster, as a chain of job arrays.
#
#   examples/slurm_convert.sh TASKS OUT INPUT... [OPTIONS]
#   examples/slurm_convert.sh 64 /shared/out '/shared/atlas/*.h5ad' --encoding packed
#
# TASKS is the size of each array. After a failure, run the same line again: finished tasks are
# kept. Name the partition, account and time in SBATCH_PARTITION, SBATCH_ACCOUNT and
# SBATCH_TIMELIMIT, and the resources in the variables below.
set -euo pipefail

if (($# < 3)); then
    echo "Usage: $0 TASKS OUT INPUT... [OPTIONS]" >&2
    exit 2
fi
tasks=$1 out=$2
shift 2

cpus=${CPUS:-8}
task_gb=${TASK_GB:-8}
# For the two steps that hold all of obs.
obs_gb=${OBS_GB:-32}

previous=

# submit NAME GB SBATCH_OPTION COMMAND: queue a step that waits for the one before it.
submit() {
    previous=$(sbatch --parsable --job-name="shardify-$1" --mem="$2G" --cpus-per-task="$cpus" \
        ${previous:+"--dependency=afterok:$previous"} --kill-on-invalid-dep=yes "$3" --wrap="$4")
    previous=${previous%%;*}
    echo "$1: job $previous"
}

# The words, quoted for the plain sh that runs a wrapped command.
quoted() {
    local word
    for word; do
        printf "'%s' " "$(printf %s "$word" | sed "s/'/'\\\\''/g")"
    done
}

share() {
    echo "$(quoted shardify task "$out" "$1" --of "$tasks") --index \$SLURM_ARRAY_TASK_ID"
}

array=--array=0-$((tasks - 1))
submit plan "$obs_gb" --ntasks=1 \
    "$(quoted shardify plan --jobs "$cpus" --memory "${task_gb}GB" "$@" "$out")"
submit prepare "$task_gb" "$array" "$(share prepare)"
submit encode "$task_gb" "$array" "$(share encode)"
submit layout "$obs_gb" --ntasks=1 "$(quoted shardify task "$out" layout)"
submit write "$task_gb" "$array" "$(share write)"
submit finish "$task_gb" --ntasks=1 "$(quoted shardify finish "$out")"
