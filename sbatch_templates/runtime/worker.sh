# shellcheck shell=bash disable=SC2154
# Each job of a sweep.

# $1 is how many jobs the sweep's earlier arrays have. A worker that is killed is started again, and continues its trials.
hpckit_run_worker() {
  local hpckit_status
  if ! grep -q ' start ' "$hpckit_events"; then
    hpckit_note start "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}" "${SLURM_JOB_NODELIST:-$HOSTNAME}"
  fi
  hpckit_ending=''
  trap 'hpckit_ending=1; kill -TERM "$!"' TERM
  for _ in 1 2 3 4; do
    "$hpckit_python" -I -X utf8 "$hpckit_archive" hpckit.sweeps.worker "$hpckit_sweep" "${1:-0}" </dev/null &
    wait "$!"
    hpckit_status=$?
    while kill -0 "$!" 2>/dev/null; do sleep 0.1; done
    if [[ $hpckit_ending || $hpckit_status =~ ^(0|3|75|12[67])$ ]]; then break; fi
  done
  if [[ ! $SLURM_CLUSTER_NAME ]]; then
    hpckit_note exit "$hpckit_status"
  elif ((hpckit_status == 75)) && [[ ! $hpckit_ending ]]; then # There is work left, and no time for it.
    hpckit_requeue_without_faulty_nodes
  fi
  exit "$hpckit_status"
}
