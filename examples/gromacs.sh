#!/bin/sh
# Usage: gromacs.sh RANKS NAME, to run NAME.tpr
#
# mdrun detects a node's GPUs in one rank and assigns them to all, so every rank must see the same set.
exec mpirun -np "${1:?ranks}" gpuwrap --view job -- gmx_mpi mdrun -nb gpu -deffnm "${2:?name}"
