#!/bin/sh
# Runs a Torch7 script with the command line that it always had:
#
#     torch7.sh train.lua -gpu 5,6
#
# cutorch connects all the GPUs it sees to each other, and with more than nine it cannot load.
# Here it sees only the two that were named, and the script is told -gpu 1,2.

exec gpuwrap --remap=-gpu --ordinal-base 1 -- th "$@"
