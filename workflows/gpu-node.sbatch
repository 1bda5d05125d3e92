#!/bin/bash
# Slides to predictions on one node, with a worker for each GPU. The arguments are those of `wsi-pipeline run`:
#
#   sbatch gpu-node.sbatch slides/ --extractor uni --labels labels.csv --target label
#
# Activate the environment first, and run `wsi-pipeline download uni` where there is a network.
# Flags to sbatch override the lines below: sbatch --partition=gpu --gres=gpu:4 gpu-node.sbatch ...
# If the time runs out, submit the same command again. It goes on from the last chunk or epoch.

#SBATCH --job-name=wsi-pipeline
#SBATCH --output=%x-%j.log
# A requeued job adds to its log.
#SBATCH --open-mode=append
#SBATCH --gres=gpu:1
# Decoding feeds the GPU, so cores decide the speed.
#SBATCH --cpus-per-task=16
#SBATCH --mem=32G
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@60

set -euo pipefail
# exec, so that Slurm's signal reaches the pipeline and not this shell.
exec wsi-pipeline run "$@"
