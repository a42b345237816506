#!/bin/sh
# Trains once for each learning rate, with as many runs at a time as the GPUs have room for:
#
#     sweep.sh train.py 0.1 0.03 0.01 0.003
#
# xargs starts up to 64 runs, and those that do not fit yet wait in gpuwrap's queue.

script=${1:?usage: sweep.sh SCRIPT RATE...}
shift

printf '%s\n' "$@" | xargs -P 64 -I RATE gpuwrap --share --mem 10G -- python "$script" --lr RATE
