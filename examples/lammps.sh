#!/bin/sh
# Usage: lammps.sh RANKS INPUT
#
# LAMMPS's KOKKOS package picks a device by local rank, so every rank sees all the job's GPUs and
# is told how many there are.
exec mpirun -np "${1:?ranks}" gpuwrap --view job --ranks-per-gpu 1 -- \
    lmp -k on g '{gpuwrap.count}' -sf kk -in "${2:?input}"
