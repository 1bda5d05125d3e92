#!/bin/bash
# Aggregation alone, from stored features: no slide, encoder or network. Give the command and its arguments:
#
#   sbatch aggregate.sbatch train --labels labels.csv --target label --aggregator querent
#   sbatch --gres=gpu:4 aggregate.sbatch compare --aggregators all --seeds 0,1,2 --labels labels.csv --target label

#SBATCH --job-name=wsi-aggregate
#SBATCH --output=%x-%j.log
# A requeued job adds to its log.
#SBATCH --open-mode=append
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
# Bags stay in memory while they fit in half of this, and are streamed when they don't.
#SBATCH --mem=64G
#SBATCH --time=08:00:00
#SBATCH --signal=B:TERM@60

set -euo pipefail
exec wsi-pipeline "$@"
