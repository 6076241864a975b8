# shellcheck shell=bash disable=SC2034,SC2154
# Counting a job's attempts, watching each one, and restarting one that has hung or lost a node.

# Call this once the attempt's start is noted. A trial that starts in a clean folder has an offset that makes it the first.
hpckit_count_attempt() {
  local kind
  hpckit_attempt=$((${hpckit_earlier_attempts:-0} + HPCKIT_RUN_ATTEMPT_OFFSET))
  while read -r _ kind _; do
    if [[ $kind == start ]]; then hpckit_attempt=$((hpckit_attempt + 1)); fi
  done <"$hpckit_events"
  if [[ $hpckit_retries && ($hpckit_has_restarted || ! $hpckit_is_trial) ]] && ((hpckit_attempt > 1)); then hpckit_announce_resume; fi
  if ((hpckit_attempt > 1 || HPCKIT_RUN_ATTEMPT_OFFSET)); then hpckit_log_size=$(wc -c <"$HPCKIT_RUN_DIR/hpckit-job.log"); fi
} 2>/dev/null

# Watches the experiment, whose process group is hpckit_pid. The job continues if the monitor fails.
hpckit_start_monitor() {
  (
    if [[ ! ${hpckit_monitor_settings-} ]]; then # A short job is over before it costs a Python.
      exec >/dev/null
      read -rt 10 <> <(:) # Unlike `sleep`, this leaves no process behind.
    fi
    trap '' TERM INT USR1 USR2
    exec "$(type -P "$hpckit_python" python3 | head -n 1)" -ES "$hpckit_runtime/_hpckit_monitor.py" "$HPCKIT_RUN_DIR" \
      "$hpckit_pid" "$((hpckit_log_size))" "$hpckit_attempt" "${hpckit_monitor_settings[@]}"
  ) </dev/null 2>/dev/null &
  hpckit_monitor=$!
  hpckit_samplers+=("$hpckit_monitor")
}

# Leaves in hpckit_verdict what the monitor has found: Hang, StartedOver or nothing.
hpckit_end_monitor() {
  hpckit_verdict=''
  kill -USR2 "$hpckit_monitor" 2>/dev/null
  wait "$hpckit_monitor"
  case $? in
    10) hpckit_verdict=Hang ;;
    11) hpckit_verdict=StartedOver hpckit_warned='' hpckit_ending=1; rm -f "$HPCKIT_STOP_FILE" ;;
    # A program that cannot know of the warning, and has reached its last step, has simply finished.
    12) if ((!hpckit_status)) && [[ $hpckit_ignores_warning && -e $HPCKIT_STOP_FILE ]]; then touch "$HPCKIT_DONE_FILE"; fi ;;
  esac
}

hpckit_fail_on_verdict() {
  if [[ ! $hpckit_verdict || $hpckit_pause ]]; then return; fi
  hpckit_note unfinished "$hpckit_verdict"
  hpckit_status=75 hpckit_ending=''
}

# Succeeds if the experiment is to start again in this allocation. If it needs other nodes, this ends the job.
hpckit_recover() {
  local action cause
  if ((!hpckit_status)) || [[ $hpckit_ending$hpckit_warned || -e $HPCKIT_STOP_FILE || -e $HPCKIT_DONE_FILE ]]; then return 1; fi
  kill -KILL -- "-$hpckit_pid" 2>/dev/null
  read -r action cause < <("$hpckit_python" -I -X utf8 "$hpckit_archive" hpckit.core.recover_in_job \
    "$HPCKIT_RUN_DIR" "$hpckit_verdict" "$hpckit_status" </dev/null)
  if [[ ! $action || $hpckit_ending$hpckit_warned || -e $HPCKIT_STOP_FILE ]]; then return 1; fi
  hpckit_note pause "$cause"
  if [[ $action == restart ]]; then
    hpckit_note exit "$hpckit_status"
    hpckit_verdict='' hpckit_has_restarted=1 HPCKIT_RUN_STARTED=$(date +%s)
    return 0
  fi
  hpckit_pause=$cause
  hpckit_end_attempt
  if [[ ! $hpckit_is_trial ]]; then # A trial's worker requeues the job.
    hpckit_requeue_without_faulty_nodes || hpckit_note unfinished RequeueFailed
  fi
  exit 75
}

# Requeues the job, and excludes the faulty nodes. Slurm changes that list only while a job waits, as it does for a while
# after a requeue.
hpckit_requeue_without_faulty_nodes() {
  local delay nodes job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}
  nodes=$(sed -n 's/^[0-9]* avoid [^ ]* //p' "$hpckit_events" | tail -n 1)
  trap '' TERM
  for delay in 1 4 15 30 ''; do
    if scontrol requeue incomplete "$job${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"; then break; fi
    if [[ $delay ]]; then sleep "$delay"; else return 1; fi
  done
  if [[ $nodes ]]; then scontrol update "JobId=$job" "ExcNodeList=$nodes" || true; fi # Running tasks of an array refuse.
}
