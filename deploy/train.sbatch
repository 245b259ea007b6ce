#!/bin/bash
#SBATCH --job-name=llama-8b
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --requeue

export RANKWATCH_SERVER=${RANKWATCH_SERVER:-http://head:7430}
RANKWATCH_TOKEN=$(<~/.rankwatch-token)
export RANKWATCH_TOKEN
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun rankwatch run --on-hang abort -- \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_PER_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$master:29400" --rdzv-id "$SLURM_JOB_ID" "$@"
code=$?

# 75 means that rankwatch ended a hung job. Try again, from the last checkpoint, up to three times.
if ((code == 75 && ${SLURM_RESTART_COUNT:-0} < 3)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
