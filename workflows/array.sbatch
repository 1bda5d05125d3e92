#!/bin/bash
# Features from a job array, then training once every task has ended:
#
#   array=$(sbatch --parsable --array=0-19 array.sbatch slides/ --extractor uni)
#   sbatch --dependency=afterany:$array gpu-node.sbatch slides/ --extractor uni --labels labels.csv --target label
#
# The second job first finishes or retries whatever the array left, so it never trains on half a cohort.
# (afterok would wait for ever on one bad slide, because a failed slide gives exit status 1.)
# Number the array from 0 with no gaps. To redo some tasks, keep the count: SHARDS=20 sbatch --array=3,7 ...

#SBATCH --job-name=wsi-extract
#SBATCH --output=%x-%A-%a.log
# A requeued job adds to its log.
#SBATCH --open-mode=append
#SBATCH --array=0-9
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=16
#SBATCH --mem=16G
#SBATCH --time=12:00:00
#SBATCH --signal=B:TERM@60

set -euo pipefail
if [[ -z ${SHARDS:-} ]] && ((SLURM_ARRAY_TASK_MAX + 1 != SLURM_ARRAY_TASK_COUNT)); then
    echo "The array must be numbered 0 to N-1. To run part of one, set SHARDS to its N." >&2
    exit 2
fi
exec wsi-pipeline extract "$@" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
