#!/usr/bin/env bash
# Trains on several machines, and continues after pre-emption or the time limit. From the checkout:
#   sbatch scripts/train.slurm --config_path RECIPE.yaml --output_dir /shared/runs/NAME
#SBATCH --job-name=ultravox
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM ten minutes before the limit: the run saves at the end of its step.
#SBATCH --signal=TERM@600
set -uo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR

# When a rank fails, its peers fail at their next collective. --wait ends any that do not.
srun --wait=120 .venv/bin/python -m ultravox.train --use_fsdp --resume "$@"
status=$?
if [[ $status == 143 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
