#!/usr/bin/env bash
# Trains on several nodes until the run is finished, however often the job is stopped.
#
#   sbatch --nodes=4 scripts/slurm.sh /scratch/runs/3b experiment=tnl_3b data.path=/scratch/fineweb
#
# The first argument is the run folder, which all nodes must see. The rest go to `tnl train`, which must be on the PATH.
#SBATCH --job-name=tnl
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
run=${1:?usage: sbatch slurm.sh RUN_DIR [key=value ...]}
shift

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# A sweep's runs lie in folders of their own, and several Slurm jobs may share one sweep.
export TNL_SWEEP_FINISHED=$run/.finished-$SLURM_JOB_ID

# At a preemption Slurm signals this script too. It must outlive the ranks, which are saving.
trap : TERM USR1

# srun starts the ranks itself, so each gets Slurm's signals and all the time that they announce.
# Compilers lock their caches, which network file systems do badly, so each node has its own.
srun --kill-on-bad-exit bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    cache=${TMPDIR:-/tmp}/tnl-$(id -u)
    export TRITON_CACHE_DIR=$cache/triton TORCHINDUCTOR_CACHE_DIR=$cache/inductor
    exec tnl train "$@"
' tnl "run.dir='$run'" "$@"

if [ ! -e "$run/finished" ] && [ ! -e "$TNL_SWEEP_FINISHED" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
