#!/bin/sh
# Runs a PyTorch script once there is a GPU with that much memory free:
#
#     pytorch.sh 20G train.py --epochs 3
#
# The GPU is cuda:0 to the script, whichever it is on the machine. If the script fails, its errors
# are searched for a cause.

memory=${1:?usage: pytorch.sh SIZE SCRIPT [ARG...]}
shift
work=$(mktemp -d) || exit
trap 'rm -r "$work"' EXIT

# The errors are shown as they come, and kept.
mkfifo "$work/errors"
tee "$work/log" <"$work/errors" >&2 &
gpuwrap --mem "$memory" -- python "$@" 2>"$work/errors"
status=$?
wait

[ "$status" -eq 0 ] || gpuwrap doctor --log "$work/log" >&2
exit "$status"
