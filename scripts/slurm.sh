#!/usr/bin/env bash
# Trains on several nodes until the run is finished, however often a time limit or a preemption stops the job.
#
#   sbatch --nodes=4 scripts/slurm.sh /scratch/runs/3b experiment=tnl_3b data.path=/scratch/fineweb
#
# The first argument is the run folder, which all nodes must see. The rest go to `tnl train`, which must be on the PATH.
# With TNL_VERB=convert they go to `tnl convert`.
#SBATCH --job-name=tnl
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

KILLED_BY_USR1=138
KILLED_BY_TERM=143
MOST_FALSE_STARTS=3 # Give up when a signal ends this many jobs in a row before their first step.
MOST_REQUEUES=${TNL_MOST_REQUEUES:-3} # Requeue this often in a row after a rank hangs or dies.

case ${1:-} in
    "" | -* | experiment=* | model=* | run.dir=*)
        echo "usage: sbatch slurm.sh RUN_DIR [key=value ...]. The run folder comes first." >&2
        exit 2
        ;;
    /*) run=$1 ;;
    \~/*) run=$HOME/${1#*/} ;;
    \~*) run=$1 ;; # tnl expands another user's home folder.
    *) run=$PWD/$1 ;;
esac
shift
if [[ ! $MOST_REQUEUES =~ ^(0|[1-9][0-9]{0,8})$ ]]; then
    echo "Error: TNL_MOST_REQUEUES is '$MOST_REQUEUES'. Set it to a whole number, such as 3." >&2
    exit 2
fi

# Prints a text as Hydra reads it back: in quotes, with each ' escaped, and backslashes before a ' doubled.
hydra_quoted() {
    printf %s "$1" | LC_ALL=C sed -z -E 's/(\\*)('\'')/\1\1\\\2/g; s/(\\*)$/\1\1'\''/; s/^/'\''/'
}

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# `tnl train` makes this file when it has saved and stopped with steps left. Several jobs may share a sweep's folder.
export TNL_STOPPED_FILE=$run/.stopped-$SLURM_JOB_ID
false_starts=$run/.false-starts-$SLURM_JOB_ID # This file has a line for each false start.
# The watchdog makes this one when it ends the job, because a rank hung or died.
export TNL_LOST_RANK_FILE=$run/.lost-rank-$SLURM_JOB_ID
losses=$run/.losses-$SLURM_JOB_ID # This file has a line for each job that lost a rank.
rm -f "$TNL_STOPPED_FILE" "$TNL_LOST_RANK_FILE"

# When Slurm ends a job it signals this script too, which must outlive the ranks while they save.
ending=false
trap ending=true TERM
trap : USR1

# srun starts the ranks itself, so each gets Slurm's signals directly, and the whole grace period.
# Compilers lock their caches, which network file systems do badly, so each node has its own.
status=0
srun --kill-on-bad-exit bash -c '
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS
    cache=${TMPDIR:-/tmp}/tnl-$(id -u)
    export TRITON_CACHE_DIR=$cache/triton TORCHINDUCTOR_CACHE_DIR=$cache/inductor
    exec tnl "${TNL_VERB:-train}" "$@"
' tnl "run.dir=$(hydra_quoted "$run")" "$@" || status=$?

job=$(scontrol show job "$SLURM_JOB_ID" || true)

out_of_time() {
    [[ $job == *Reason=TimeLimit* ]]
}

# Slurm would let us requeue a cancelled job. A preempted one looks the same, and Slurm requeues that itself.
cancelled() {
    ! out_of_time && [[ $ending == true || $job =~ JobState=(COMPLETING|CANCELLED) ]]
}

# A signal kills a rank before its first step. SIGTERM alone proves nothing, as srun sends it when another rank fails.
false_start() {
    case $status in
        "$KILLED_BY_USR1") true ;;
        "$KILLED_BY_TERM") out_of_time || [[ $job =~ PreemptTime=[0-9] ]] ;;
        *) false ;;
    esac
}

requeue=false
if cancelled; then
    :
elif false_start; then
    mkdir -p "$run"
    echo >>"$false_starts"
    if (($(wc -l <"$false_starts") < MOST_FALSE_STARTS)); then
        requeue=true
    else
        echo "Error: the job was stopped before its first step $MOST_FALSE_STARTS times in a row." \
            "Give it a --time well above the 10 minutes of --signal, and tokenise first with tnl prepare." >&2
    fi
elif [[ $status != 0 && -e $TNL_LOST_RANK_FILE ]]; then
    rm -f "$false_starts"
    echo >>"$losses"
    if (($(wc -l <"$losses") <= MOST_REQUEUES)); then
        requeue=true
    else
        echo "Error: a rank hung or died again after $MOST_REQUEUES requeues in a row. If the errors above name one" \
            "node, submit the job with --exclude. On a cluster that often fails, raise TNL_MOST_REQUEUES." >&2
    fi
elif [[ $status == 0 && -e $TNL_STOPPED_FILE ]]; then
    rm -f "$false_starts" "$losses"
    requeue=true
fi
rm -f "$TNL_STOPPED_FILE" "$TNL_LOST_RANK_FILE"

if $requeue; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
rm -f "$false_starts" "$losses"
exit "$status"
