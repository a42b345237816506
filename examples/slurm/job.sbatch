#!/bin/sh
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
# Usage: sbatch job.sbatch PROGRAM [ARG...]
#
# With --gres, Slurm shows every task all four GPUs, and gpuwrap gives each its own.
# It goes inside srun, so that it runs on every node.
exec srun gpuwrap -- "$@"
