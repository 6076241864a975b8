#!/bin/bash
# The notifier. It stays on the machine that has submitted a run, so it needs nothing from the compute nodes.
# $1 is hpckit's Python, $2 the run's list of notices, and the rest are files that change when something has happened.
# Python runs only for a moment, so that a hundred notifiers do not fill a login node.

python=$1 notices=$2
shift 2

state() { grep -shoE '^[0-9]+ (exit|end|pause|signal|cancel|unfinished) .*|"is_stalled": true' "$@"; }

# A job that is killed, or that never starts, changes no file. So the scheduler is asked too, less and less often.
watch() {
  local seen='' waited nap pause=20 failures=0
  while ((failures < 500)); do # That is about two days without an answer.
    for ((waited = 0; waited < pause; waited += nap)); do
      nap=$((SECONDS < 600 ? 1 + SECONDS / 60 : 10))
      sleep "$nap"
      [[ -e $notices ]] || return
      if [[ $(state "$@") != "$seen" ]]; then pause=1; fi
    done
    seen=$(state "$@")
    "$python" -X utf8 -m hpckit.core.notify "${notices%/*}"
    case $? in
      0) return ;;
      75) failures=0 ;; # The run has not ended, or a notice is to be tried again.
      *) failures=$((failures + 1)) ;;
    esac
    pause=$((pause < 100 ? pause * 3 : 300))
  done
}

watch "$@" &
