# shellcheck shell=bash disable=SC2154
# Starting the command once for each rank. Ranks learn of the job's end through files, as signals do not get through.

# The ranks meet on the first node, at a port that is free. Jobs that start together differ in their process ids.
# This comes before the experiment's own variables, which may use these or replace them.
hpckit_plan_ranks() {
  local cpus=${SLURM_CPUS_ON_NODE:-} quota
  export HPCKIT_RANK_NODES=${SLURM_JOB_NUM_NODES:-1} MASTER_ADDR=127.0.0.1 MASTER_PORT=$((20000 + $$ % 12000))
  if ((HPCKIT_RANK_NODES > 1)); then MASTER_ADDR=$(scontrol show hostnames | sed -n 1p); fi
  while grep -qs "$(printf '^ *[0-9]*: [0-9A-F]*:%04X ' "$MASTER_PORT")" /proc/net/tcp{,6}; do
    MASTER_PORT=$((20000 + (MASTER_PORT + 3001) % 12000))
  done
  if [[ ! $cpus ]]; then # A container sees all of its host's CPUs, and has a quota.
    cpus=$(unset OMP_NUM_THREADS; nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    quota=$(cat /sys/fs/cgroup/{cpu.max,cpu/cpu.cfs_{quota,period}_us} 2>/dev/null || true)
    if [[ $quota =~ ^([0-9]+)[[:space:]]([0-9]+) ]] && ((BASH_REMATCH[1] / BASH_REMATCH[2] < cpus)); then
      cpus=$((BASH_REMATCH[1] / BASH_REMATCH[2]))
    fi
  fi
  export OMP_NUM_THREADS=$((cpus > hpckit_ranks ? cpus / hpckit_ranks : 1))
  export LOCAL_WORLD_SIZE=$hpckit_ranks WORLD_SIZE=$((HPCKIT_RANK_NODES * hpckit_ranks))
}

# The variables that appear after this are those of `setup`.
hpckit_begin_setup() { hpckit_old_variables=$(compgen -v); }

# Runs the bash on its standard input once for each rank, and exits with the code of the rank that failed first.
hpckit_launch() {
  set +aeu
  IFS=$' \t\n' # `setup` may have changed it.
  trap - ERR
  # Each rank is a new shell, in which the user's BASH_ENV would undo the environment.
  if [[ $hpckit_runtime ]]; then export BASH_ENV=$hpckit_runtime/bash_env.sh; else unset BASH_ENV; fi
  IFS= read -rd '' HPCKIT_RANK_COMMAND
  export HPCKIT_RANK_COMMAND
  if [[ $hpckit_old_variables ]]; then hpckit_share_setup; fi
  rm -f "$HPCKIT_RUN_DIR"/hpckit-{ending,failed}
  {
    declare -p hpckit_launcher hpckit_ranks hpckit_warn_before hpckit_warn_signal
    declare -f hpckit_rank hpckit_watch_rank hpckit_mask_term hpckit_send_warning
    declare -f hpckit_node hpckit_torchrun_node hpckit_deepspeed_node hpckit_srun_node
    echo '"$@"'
  } >"$HPCKIT_RUN_DIR/hpckit-launch.sh" 2>/dev/null
  trap ': >>"$HPCKIT_RUN_DIR/hpckit-ending"' TERM INT
  set -m # srun gets a process group of its own, because it answers TERM by killing every rank at once.
  hpckit_start_nodes
  set +m
  wait "$!"
  hpckit_result=$?
  while kill -0 "$!" 2>/dev/null; do sleep 0.2; done
  # Launchers hide the exit code of a rank. Codes that ranks also end with once a peer has died come last.
  if [[ -s $HPCKIT_RUN_DIR/hpckit-failed ]]; then
    hpckit_failures=$(sed '/later/,$d' "$HPCKIT_RUN_DIR/hpckit-failed")
    read -r hpckit_first hpckit_result < <(grep -vE ' (1|13[47]|143)$' <<<"$hpckit_failures" || echo "$hpckit_failures")
    echo "hpckit: rank $hpckit_first exited with code $hpckit_result."
  elif [[ -s $HPCKIT_RUN_DIR/hpckit-ending ]]; then
    read -r hpckit_result <"$HPCKIT_RUN_DIR/hpckit-ending"
  fi
  rm -f "$HPCKIT_RUN_DIR"/hpckit-{ending,failed,launch.sh}
  exit "$hpckit_result"
}

# Gives the ranks the functions of `setup`, and those of its variables that the command or a function names.
hpckit_share_setup() {
  local hpckit_name
  HPCKIT_RANK_SETUP=$(for hpckit_name in $(compgen -A function); do [[ $hpckit_name == hpckit_* ]] || declare -f "$hpckit_name"; done)
  for hpckit_name in $(compgen -v | grep -vxFf <(echo "$hpckit_old_variables") | grep -vE '^(BASH|HPCKIT|hpckit|PIPESTATUS|_$)'); do
    if [[ $HPCKIT_RANK_COMMAND$HPCKIT_RANK_SETUP == *"$hpckit_name"* ]]; then HPCKIT_RANK_SETUP+=$'\n'$(declare -p "$hpckit_name"); fi
  done
  export HPCKIT_RANK_SETUP
  HPCKIT_RANK_COMMAND="eval \"\$HPCKIT_RANK_SETUP\"; $HPCKIT_RANK_COMMAND"
}

# Starts one process in the background, which ends when all ranks have.
hpckit_start_nodes() {
  local hpckit_cpus=$((SLURM_CPUS_PER_TASK * ${SLURM_NTASKS_PER_NODE:-1}))
  local hpckit_options=(--kill-on-bad-exit=1 --wait=0 --export=ALL)
  if [[ $hpckit_host_starts_ranks ]]; then
    hpckit_ask_host_for_ranks </dev/null &
  elif ! hpckit_needs_srun; then
    bash "$HPCKIT_RUN_DIR/hpckit-launch.sh" hpckit_node </dev/null &
  elif [[ $hpckit_launcher == srun ]]; then
    if [[ $hpckit_overcommit ]]; then
      hpckit_options+=(--overcommit --cpus-per-task=1)
    elif ((hpckit_cpus)); then
      hpckit_options+=("--cpus-per-task=$((hpckit_cpus / hpckit_ranks))")
    fi
    srun --ntasks="$WORLD_SIZE" --ntasks-per-node="$hpckit_ranks" "${hpckit_options[@]}" \
      ${hpckit_enter+"${hpckit_enter[@]}"} bash "$HPCKIT_RUN_DIR/hpckit-launch.sh" hpckit_rank </dev/null &
  else
    if ((hpckit_cpus)); then hpckit_options+=("--cpus-per-task=$hpckit_cpus"); fi
    srun --ntasks="$HPCKIT_RANK_NODES" --ntasks-per-node=1 --cpu-bind=none "${hpckit_options[@]}" \
      ${hpckit_enter+"${hpckit_enter[@]}"} bash "$HPCKIT_RUN_DIR/hpckit-launch.sh" hpckit_node </dev/null &
  fi
}

hpckit_needs_srun() {
  if [[ $hpckit_launcher == srun ]]; then [[ $SLURM_CLUSTER_NAME ]]; else ((${SLURM_JOB_NUM_NODES:-1} > 1)); fi
}

# Starts the ranks of one node.
# shellcheck disable=SC2317,SC2329 # Another shell calls it.
hpckit_node() {
  trap : TERM USR1
  "hpckit_${hpckit_launcher}_node"
}

# shellcheck disable=SC2317,SC2329 # Another shell calls it.
hpckit_torchrun_node() {
  (hpckit_mask_term SIG_BLOCK torchrun --nnodes="$HPCKIT_RANK_NODES" --node_rank="${SLURM_NODEID:-0}" \
    --nproc_per_node="$hpckit_ranks" --master_addr="$MASTER_ADDR" --master_port="$MASTER_PORT" --monitor_interval=0.5 \
    --no_python bash "$HPCKIT_RUN_DIR/hpckit-launch.sh" hpckit_rank)
}

# This is what the `deepspeed` command starts on each node, for which it would need SSH.
# shellcheck disable=SC2317,SC2329 # Another shell calls it.
hpckit_deepspeed_node() {
  local hpckit_number hpckit_world hpckit_slots=0
  for ((hpckit_number = 1; hpckit_number < hpckit_ranks; hpckit_number++)); do hpckit_slots+=,$hpckit_number; done
  for hpckit_number in $(seq "$HPCKIT_RANK_NODES"); do hpckit_world+=",\"$hpckit_number\":[$hpckit_slots]"; done
  export HPCKIT_RANK_GPUS=${CUDA_VISIBLE_DEVICES-unset}
  (hpckit_mask_term SIG_BLOCK python3 -m deepspeed.launcher.launch --node_rank="${SLURM_NODEID:-0}" \
    --world_info="$(base64 <<<"{${hpckit_world#,}}" | tr -d '\n')" --master_addr="$MASTER_ADDR" --master_port="$MASTER_PORT" \
    --no_local_rank --no_python bash "$HPCKIT_RUN_DIR/hpckit-launch.sh" hpckit_rank)
}

# Where there is no Slurm, this stands in for srun.
# shellcheck disable=SC2317,SC2329 # Another shell calls it.
hpckit_srun_node() {
  local hpckit_number hpckit_pids=() hpckit_result=0
  set -m
  for ((hpckit_number = 0; hpckit_number < hpckit_ranks; hpckit_number++)); do
    SLURM_PROCID=$hpckit_number SLURM_LOCALID=$hpckit_number bash "$HPCKIT_RUN_DIR/hpckit-launch.sh" hpckit_rank &
    hpckit_pids+=("$!")
  done
  set +m
  for hpckit_number in "${hpckit_pids[@]}"; do wait "$hpckit_number" || hpckit_result=$?; done
  return "$hpckit_result"
}

# Becomes the command $2..., with TERM held back if $1 is SIG_BLOCK, or let through again if it is SIG_UNBLOCK.
# Slurm may send TERM to every process. The launcher would then kill its ranks after 30 seconds, whatever time they have.
# shellcheck disable=SC2317,SC2329 # Another shell calls it.
hpckit_mask_term() {
  exec python3 -ISc 'import os, signal, sys
for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ: signal.signal(ignored_by_python, signal.SIG_DFL)
signal.pthread_sigmask(getattr(signal, sys.argv[1]), [signal.SIGTERM])
try: os.execvp(sys.argv[2], sys.argv[2:])
except FileNotFoundError: print(sys.argv[2] + ": command not found", file=sys.stderr); sys.exit(127)' "$@"
}

# Runs the command of one rank, labels its output, and records a failure.
# shellcheck disable=SC2317,SC2329 # Another shell calls it.
hpckit_rank() {
  trap '' TERM USR1 # Slurm's TERM may only announce preemption. The watcher passes on what is meant for the program.
  local hpckit_become=(hpckit_mask_term SIG_UNBLOCK)
  if [[ $hpckit_launcher == srun ]]; then
    export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID
    hpckit_become=(exec)
  elif [[ $hpckit_launcher == deepspeed ]]; then
    export CUDA_VISIBLE_DEVICES=$HPCKIT_RANK_GPUS # DeepSpeed sets it to 0,1,..., which may be other people's GPUs.
    if [[ $HPCKIT_RANK_GPUS == unset ]]; then unset CUDA_VISIBLE_DEVICES; fi
  fi
  if ((WORLD_SIZE > 1)); then # Each line gets its rank in front. So does each state of a progress bar.
    export TQDM_MININTERVAL=${TQDM_MININTERVAL:-10}
    exec > >(LC_ALL=C stdbuf -o0 tr '\r' '\n' | LC_ALL=C grep -aH --line-buffered --label="[rank$RANK]" '') 2>&1
    hpckit_labeller=$!
  fi
  set -m
  (trap - TERM USR1; "${hpckit_become[@]}" bash -eo pipefail -c "$HPCKIT_RANK_COMMAND") </dev/null &
  hpckit_program=$!
  exec &>/dev/null
  hpckit_watch_rank "$hpckit_program" &
  set +m
  wait "$hpckit_program"
  hpckit_result=$?
  if [[ ! -e $HPCKIT_RUN_DIR/hpckit-ending ]] && ((hpckit_result)); then
    echo "$RANK $hpckit_result" >>"$HPCKIT_RUN_DIR/hpckit-failed"
    sleep 1 # The rank that was at fault may still be exiting. Those that end later are only being stopped.
    echo later >>"$HPCKIT_RUN_DIR/hpckit-failed"
  fi
  if [[ -e $HPCKIT_RUN_DIR/hpckit-ending ]]; then
    while kill -0 -- "-$hpckit_program"; do sleep 0.2; done # A wrapper dies at once, while its program is still saving.
    if ((hpckit_result)); then echo "$hpckit_result" >>"$HPCKIT_RUN_DIR/hpckit-ending"; fi
    hpckit_result=0 # A launcher that saw a failure would kill the ranks that are still saving.
  fi
  for _ in {1..60}; do kill -0 "$hpckit_labeller" || break; sleep 0.05; done # The last lines must reach the log.
  if [[ $hpckit_warn_before && -e $HPCKIT_STOP_FILE ]]; then return 0; fi # The others may still be saving.
  return "$hpckit_result"
}

# Runs beside a rank's program, $1. It passes on the warning and the job's end, and ends $1 if another rank has died.
# shellcheck disable=SC2317,SC2329 # Another shell calls it.
hpckit_watch_rank() {
  local patience=0
  while sleep 1 && kill -0 "$1"; do
    : <"$HPCKIT_RUN_DIR" # Opening the folder makes NFS show new files.
    if [[ -e $HPCKIT_RUN_DIR/hpckit-ending ]]; then kill -TERM -- "-$1"; return; fi
    if [[ $hpckit_warn_before && -e $HPCKIT_STOP_FILE ]] && ((!patience)); then
      patience=$((SECONDS + hpckit_warn_before)) # The program may be saving, whatever has become of the others.
      if [[ $hpckit_warn_signal ]]; then hpckit_send_warning "$1" || kill "-$hpckit_warn_signal" -- "-$1"; fi
    fi
    if [[ -e $HPCKIT_RUN_DIR/hpckit-failed ]] && ((SECONDS >= patience)); then
      sleep 1; kill -TERM -- "-$1"; sleep 3
      if [[ -e $HPCKIT_RUN_DIR/hpckit-ending ]]; then return; fi # That rank died of Slurm's TERM, which reached it first.
      kill -KILL -- "-$1"
    fi
  done
}
