# shellcheck shell=bash disable=SC2154
# What the shell inside a container does around the experiment.

# Sends the host what `setup` has changed, and ends when the ranks have.
# shellcheck disable=SC2317,SC2329 # The container's shell calls it.
hpckit_ask_host_for_ranks() {
  local hpckit_name hpckit_line
  trap '' TERM
  {
    for hpckit_name in $(compgen -e); do
      hpckit_line=$(declare -p "$hpckit_name")
      if [[ $hpckit_first_exports$'\n' != *"$hpckit_line"$'\n'* ]]; then echo "$hpckit_line"; fi
    done
    printf 'ulimit -Sn %q; cd %q || exit\0' "$(ulimit -Sn)" "$PWD"
  } >"$hpckit_container_folder/ranks"
  read -r hpckit_line <"$hpckit_container_folder/ranks"
  exit "${hpckit_line:-1}"
}

# shellcheck disable=SC2317,SC2329 # The container's shell calls it.
hpckit_start_inside() {
  local hpckit_name
  unset HPCKIT_RUN_KEPT
  for hpckit_name in SSL_CERT_{FILE,DIR} {REQUESTS,CURL}_CA_BUNDLE CUDA_{HOME,PATH} CC CXX; do # These may name the host's files.
    if [[ ${!hpckit_name} == /* && ! -e ${!hpckit_name} ]]; then unset "$hpckit_name"; fi
  done
  if [[ $HF_HUB_OFFLINE ]]; then unset TRANSFORMERS_CACHE PYTORCH_TRANSFORMERS_CACHE SENTENCE_TRANSFORMERS_HOME; fi
  hpckit_first_exports=$(export -p)
  # shellcheck source=/dev/null
  if [[ $HPCKIT_RUN_MANIFEST ]]; then source "$BASH_ENV"; fi
  "$@"
}

# shellcheck disable=SC2317,SC2329 # The container's shell calls it.
hpckit_run_strictly() {
  set -eo pipefail
  hpckit_experiment "$@"
}

# Runs the experiment, and passes on the warning and the job's end. The image goes away when this shell ends.
# shellcheck disable=SC2317,SC2329 # The container's shell calls it.
hpckit_supervise() {
  local hpckit_pid hpckit_watcher hpckit_result
  trap : TERM USR1
  set -m
  (if [[ ! $hpckit_warn_before ]]; then trap 'exit 143' TERM; fi; hpckit_run_strictly "$@") &
  hpckit_pid=$!
  hpckit_watch_container "$hpckit_pid" &>/dev/null &
  hpckit_watcher=$!
  set +m
  while wait "$hpckit_pid"; hpckit_result=$?; kill -0 "$hpckit_pid"; do :; done 2>/dev/null
  # A wrapper dies at once, while its program is still saving.
  while [[ -e $hpckit_container_folder/ending || -e $HPCKIT_STOP_FILE ]] && kill -0 -- "-$hpckit_pid"; do sleep 0.2; done 2>/dev/null
  { kill -KILL -- "-$hpckit_watcher" && wait "$hpckit_watcher"; } 2>/dev/null
  exit "$hpckit_result"
}

# Under a launcher, each rank has a watcher of its own for the warning.
# shellcheck disable=SC2317,SC2329 # The container's shell calls it.
hpckit_watch_container() {
  trap '' TERM USR1
  until [[ -e $hpckit_container_folder/ending ]]; do
    if [[ $hpckit_warn_signal && ! $hpckit_launcher && -e $HPCKIT_STOP_FILE ]]; then
      hpckit_send_warning "$1" || kill "-$hpckit_warn_signal" -- "-$1"
      hpckit_warn_signal=''
    fi
    sleep 0.5
  done
  kill -TERM -- "-$1"
}
