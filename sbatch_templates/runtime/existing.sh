# shellcheck shell=bash disable=SC2154
# The wrapper around an sbatch script of the user's own.

hpckit_open_existing() {
  # shellcheck disable=SC2034 # Every event ends with it.
  hpckit_note_suffix=${SLURM_ARRAY_TASK_ID:+ task=$SLURM_ARRAY_TASK_ID:$SLURM_JOB_ID}
  if [[ ! -f $hpckit_events ]]; then
    echo "hpckit: $HPCKIT_RUN_ID was withdrawn, or is on storage that this node cannot see." >&2
    exit 1
  fi
  hpckit_note start "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" "${SLURMD_NODENAME:-$HOSTNAME}"
}

# Runs the script so that each signal reaches it exactly once, and leaves its exit code in hpckit_status.
hpckit_run_existing() {
  local hpckit_name hpckit_passed=0 hpckit_signals=(TERM HUP INT QUIT ABRT ALRM USR1 USR2 URG XCPU)
  coproc hpckit_witness "${hpckit_signals[@]}"
  exec 8>&"${COPROC[1]}" 9<&"${COPROC[0]}"
  read -r -u 9 _ # The script must not start before the witness has set its traps.
  hpckit_pending=()
  # The traps only take note, because bash can lose a signal that comes while a trap is at work.
  for hpckit_name in "${hpckit_signals[@]}"; do
    # shellcheck disable=SC2064 # The name is meant to expand now.
    trap "hpckit_pending+=($hpckit_name)" "$hpckit_name"
  done
  (trap - INT QUIT; exec "${hpckit_command[@]}") <&0 8>&- 9<&- &
  hpckit_script=$!
  trap '' PIPE # The witness may be killed.
  while kill -0 "$hpckit_script" 2>/dev/null; do
    if ((hpckit_passed < ${#hpckit_pending[@]})); then
      hpckit_pass_on "${hpckit_pending[hpckit_passed++]}"
    else
      hpckit_wait_briefly # `wait` could sleep through a signal, or lose the exit code.
    fi
  done
  wait "$hpckit_script"
  hpckit_status=$?
  if [[ ${hpckit_pending[*]} == *TERM* ]]; then hpckit_note signal TERM; fi
  hpckit_note exit "$hpckit_status"
}

# Slurm signals either the batch shell or the whole job. This process tells which, as only the second reaches it.
# For each name of a signal that it reads, it answers whether it has had one more of those.
hpckit_witness() {
  local name seen=''
  for name; do
    # shellcheck disable=SC2064 # The name is meant to expand now.
    trap "seen+='<$name>'" "$name"
  done
  echo ready
  while read -r name; do
    if [[ $seen == *"<$name>"* ]]; then
      seen=${seen/"<$name>"/}
      echo yes
    else
      echo no
    fi
  done
}

# Sends signal $1 to the script, unless the whole job has had it.
hpckit_pass_on() {
  if hpckit_was_witnessed "$1"; then return; fi
  hpckit_wait_briefly # Slurm signals one process after another, so it may not have reached the witness yet.
  hpckit_was_witnessed "$1" || kill "-$1" "$hpckit_script"
} 2>/dev/null

# The answer is waited for without a limit, because silence proves nothing on a busy node.
hpckit_was_witnessed() {
  local answer
  echo "$1" >&8 && read -r -u 9 answer && [[ $answer == yes ]]
}

# Waits a moment without starting a process. The witness says nothing unless it is asked.
hpckit_wait_briefly() {
  read -r -t 0.3 -u 9 _
  if (($? <= 128)); then sleep 1; fi
} 2>/dev/null

# A script may ask Slurm for its own path, to find the files beside it. Slurm would name this wrapper.
# shellcheck disable=SC2016,SC2028 # The programs that are written here expand these.
hpckit_report_own_path() {
  local name real folder=$HPCKIT_RUN_DIR/hpckit-bin
  mkdir -p "$folder"
  for name in scontrol squeue; do
    real=$(type -P "$name") || continue
    {
      printf '#!/bin/bash\nanswer=$(%q "$@") code=$?\n' "$real"
      echo '[[ ! $answer ]] || printf "%s\n" "${answer//"$HPCKIT_RUN_DIR/hpckit-job.sh"/"$HPCKIT_RUN_OWN_PATH"}"; exit $code'
    } >"$folder/$SLURM_JOB_ID" && chmod +x "$folder/$SLURM_JOB_ID" && mv "$folder/$SLURM_JOB_ID" "$folder/$name"
  done
  PATH=$folder:$PATH
}
