# shellcheck shell=bash disable=SC2154
# Warning the program before the job ends, and requeueing the job. These functions run without `set -e`.

# Slurm restarts a job by itself after preemption or a node failure, whatever the script has decided.
hpckit_exit_if_restart_is_needless() {
  if ((${hpckit_restarts:-0} && ${hpckit_retries:-0})); then # `recover` has its own restarts.
    hpckit_restarts=$((hpckit_restarts + $(grep -c '^[0-9]* avoid ' "$hpckit_events")))
  fi
  if ((!SLURM_RESTART_COUNT)); then
    if [[ ! $hpckit_events ]]; then rm -f "$HPCKIT_DONE_FILE"; fi # It may be left from the job that this one resumes.
  elif [[ $hpckit_events ]] && grep -q " finished $SLURM_JOB_ID$" "$hpckit_events"; then
    echo "hpckit: Slurm restarted the job, but the run has completed."
    exit 0
  elif [[ -e $HPCKIT_DONE_FILE ]]; then
    echo "hpckit: Slurm restarted the job, but the program has finished."
    hpckit_note_start
    hpckit_note exit 0
    exit 0
  elif ((SLURM_RESTART_COUNT > ${hpckit_restarts:-$hpckit_retries})); then
    hpckit_note_requeue_limit "Slurm restarted the job, but"
    exit 75
  fi
}

hpckit_note_requeue_limit() {
  local restarts="${hpckit_restarts:-$hpckit_retries} restarts are"
  if [[ $restarts == "1 "* ]]; then restarts="1 restart is"; fi
  echo "hpckit: $1 its $restarts used up."
  hpckit_note unfinished RequeueLimit
}

# Runs the experiment, and asks it to stop when the scheduler warns of the end. Leaves its exit code in hpckit_status.
# hpckit_alive is the process, or with a minus the process group, that must end before the job does.
hpckit_run_warned() {
  hpckit_warned='' hpckit_ending='' hpckit_deadline=''
  trap 'hpckit_warned=1' USR1
  trap 'hpckit_ending=1' TERM INT
  rm -f "$HPCKIT_STOP_FILE"
  hpckit_note_start
  if [[ $hpckit_restarts && ! $hpckit_retries ]]; then
    echo "hpckit: attempt $((SLURM_RESTART_COUNT + 1)) of at most $((hpckit_restarts + 1)), on ${SLURM_JOB_NODELIST:-$HOSTNAME}."
  fi
  if [[ $hpckit_events ]]; then hpckit_count_attempt; fi
  set -m
  HPCKIT_ATTEMPT=${hpckit_attempt:-$HPCKIT_ATTEMPT} hpckit_start </dev/null &
  hpckit_pid=$! hpckit_alive=$! hpckit_sentinel=''
  set +m
  if [[ $hpckit_events ]]; then hpckit_start_monitor; fi
  if [[ ! $hpckit_is_trial ]]; then hpckit_start_sentinel; fi
  while [[ ! $hpckit_ending ]] && kill -0 -- "$hpckit_alive" 2>/dev/null; do
    if [[ $hpckit_sentinel ]] && ! kill -0 "$hpckit_sentinel" 2>/dev/null; then
      if wait "$hpckit_sentinel"; then hpckit_warned=1; else echo "hpckit: srun failed, so preemption will come unannounced."; fi
      hpckit_sentinel=''
    elif [[ ! $hpckit_deadline && ($hpckit_warned || -e $HPCKIT_STOP_FILE) ]]; then
      hpckit_ask_to_stop
    elif [[ $hpckit_restarts && ! -e $HPCKIT_DONE_FILE ]] && ((hpckit_deadline && SECONDS > hpckit_deadline)); then
      break
    fi
    sleep 0.5
  done 2>/dev/null # Bash would report a killed experiment here, with this script's own code.
  hpckit_status=143
  if [[ ! $hpckit_ending ]] && ! kill -0 -- "$hpckit_alive" 2>/dev/null; then
    wait "$hpckit_pid"
    hpckit_status=$?
  else
    hpckit_note signal TERM
    hpckit_alive=-$hpckit_pid
    kill -TERM -- "$hpckit_alive" 2>/dev/null
  fi
  if [[ $hpckit_sentinel ]]; then kill -USR1 "$hpckit_sentinel" 2>/dev/null; fi
}

# Slurm announces preemption only to job steps. This step does nothing but end when it is told.
# Before Slurm 22.05, it would keep a CPU from the experiment's own steps.
hpckit_start_sentinel() {
  if [[ ! $SLURM_CLUSTER_NAME || $(srun --version) == *\ 2[01].* ]]; then return; fi
  env -u SLURM_GPUS -u SLURM_GPUS_PER_NODE srun --job-name=hpckit --overlap -N1 -n1 --mem=0 --gres=none --export=ALL \
    bash -c 'trap "kill \$!; exit 0" TERM USR1; sleep 999d & wait' </dev/null &>/dev/null &
  hpckit_sentinel=$!
}

# Under a launcher, each rank sees the stop file and signals its own program. So does a container.
hpckit_ask_to_stop() {
  hpckit_warned=1 hpckit_deadline=$((SECONDS + hpckit_warn_before))
  echo "hpckit: the job is about to end, so the program is asked to stop."
  touch "$HPCKIT_STOP_FILE"
  if [[ $hpckit_is_trial ]]; then hpckit_note warned stop; fi
  if [[ $hpckit_warn_signal && ! $hpckit_launcher$hpckit_has_container ]] && ! hpckit_send_warning "$hpckit_pid"; then
    kill "-$hpckit_warn_signal" -- "-$hpckit_pid"
    hpckit_alive=-$hpckit_pid
  fi
}

# Sends the signal to the topmost programs, from process $1 down, that are ready for it. Fails if there are none.
# Shells and launchers on the way would die of it, and so would the data loaders below.
# /proc has a mask each for the signals that a process blocks, ignores and catches, in which signal N is bit N - 1.
hpckit_send_warning() {
  local program blocked ignored caught child result=1 bit=$((1 << $(kill -l "$hpckit_warn_signal") - 1))
  program=$(tr '\0' ' ' <"/proc/$1/cmdline")
  read -r blocked ignored caught < <(sed -nE 's/^Sig(Blk|Ign|Cgt):\s*/0x/p' "/proc/$1/status" | tr '\n' ' '; echo)
  if [[ $program =~ ^([^ ]*/)?(ba|da|k|z)?sh\  ]]; then
    # Every shell catches INT, and one with an EXIT trap catches every signal. It dies of the signal afterwards.
    if [[ $hpckit_warn_signal != INT ]] && ((caught & bit && !(caught & 1 << $(kill -l VTALRM) - 1))); then
      kill "-$hpckit_warn_signal" "$1" && result=0
    fi
  elif [[ ! $program =~ bin/(torchrun|deepspeed|accelerate)\ |-m\ (torch.distributed|deepspeed.launcher) ]]; then
    if (((blocked | ignored | caught) & bit)); then kill "-$hpckit_warn_signal" "$1"; return; fi
  fi
  while IFS=/ read -r _ _ child _; do
    hpckit_send_warning "$child" && result=0
  done < <(grep -ls "^PPid:\s$1$" /proc/[0-9]*/status)
  return "$result"
} 2>/dev/null

# Any exit after the warning is a pause, unless the program has made HPCKIT_DONE_FILE. Leaves the cause in hpckit_pause.
hpckit_requeue_if_paused() {
  local delay only_if=incomplete # With this word, Slurm leaves alone a job that has just been cancelled.
  local job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
  hpckit_pause=''
  if [[ ! $hpckit_ending && ($hpckit_warned || -e $HPCKIT_STOP_FILE) ]]; then hpckit_pause=time_limit; fi
  if [[ $SLURM_CLUSTER_NAME ]]; then
    # shellcheck disable=SC2031 # They are meant to be unset only for squeue.
    case $(unset "${!SQUEUE_@}"; squeue -h -j "$job" -O 'State:/,Reason:/,PreemptTime:') in
      COMPLETING/TimeLimit/*) hpckit_pause=time_limit only_if='' ;; # The warning came too late.
      COMPLETING/*) hpckit_pause='' hpckit_ending=1 ;; # The job was cancelled, or Slurm itself has requeued it.
      */*/*[0-9]*) hpckit_pause=preempted ;;
    esac
  fi
  if [[ ! $hpckit_pause || -e $HPCKIT_DONE_FILE ]]; then
    hpckit_pause=''
    return
  elif ((SLURM_RESTART_COUNT >= hpckit_restarts)); then
    hpckit_note_requeue_limit "the program has not finished, and"
    return
  fi
  echo "hpckit: paused (${hpckit_pause/_/ }), with exit code $hpckit_status. The job is requeued."
  hpckit_note pause "$hpckit_pause"
  for delay in 1 2 4 8 15 30 ''; do
    if [[ ! $SLURM_CLUSTER_NAME ]] || scontrol requeue ${only_if:+"$only_if"} "$job"; then return; fi
    if [[ $delay ]]; then sleep "$delay"; fi
  done
  hpckit_note unfinished RequeueFailed
  echo "hpckit: Slurm did not requeue the job."
}

# A program that exits after the warning may have stopped half way, unless it has made HPCKIT_DONE_FILE.
hpckit_fail_if_stopped_early() {
  if ((!hpckit_status)) && [[ ($hpckit_warned || -e $HPCKIT_STOP_FILE) && ! -e $HPCKIT_DONE_FILE ]]; then
    echo "hpckit: the program has stopped after the warning, and has not made HPCKIT_DONE_FILE."
    hpckit_note unfinished StoppedEarly
    hpckit_status=75
  fi
}

# A program that was sent TERM may still be saving. Once the job is ending, Slurm's KILL sets the limit.
hpckit_wait_for_saving() {
  hpckit_deadline=$((SECONDS + 10))
  while kill -0 -- "$hpckit_alive" 2>/dev/null && ((hpckit_ending || SECONDS < hpckit_deadline)); do sleep 0.2; done
  rm -f "$HPCKIT_STOP_FILE"
}

# The next attempt needs the run's folder as it is.
hpckit_exit_if_unfinished() {
  if [[ $hpckit_pause ]]; then exit 75; fi
  if [[ $hpckit_ending ]]; then exit "$hpckit_status"; fi
  # After a preemption, Slurm 24.11 takes the end of the next attempt for one too, and may restart the job.
  if ((SLURM_RESTART_COUNT && !hpckit_status)); then
    if [[ $hpckit_events ]]; then hpckit_note finished "$SLURM_JOB_ID"; else touch "$HPCKIT_DONE_FILE"; fi
  fi
}
