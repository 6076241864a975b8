# shellcheck shell=bash disable=SC2154
# What a job from `hpckit submit`, or a trial of a sweep, does around the experiment.

hpckit_open_run() {
  hpckit_tree=$HPCKIT_RUN_DIR/work
  HPCKIT_RUN_STARTED=$(date +%s)
  export HPCKIT_RUN_STARTED
  # The user's own BASH_ENV has run for this shell, and would undo the environment in other shells.
  export BASH_ENV=$hpckit_runtime/bash_env.sh
}

# A run has exactly one job, even if sbatch was called twice for it.
hpckit_exit_unless_first() {
  if [[ -w $hpckit_events && ! -e $HPCKIT_RUN_DIR/hpckit-job-$((hpckit_resumes + 1)).sh ]]; then
    if (((${hpckit_restarts:-0} || ${hpckit_retries:-0}) && SLURM_RESTART_COUNT)); then return; fi
    if ! grep -q ' start ' "$hpckit_events" && { ((hpckit_resumes)) || mkdir "$HPCKIT_RUN_DIR/hpckit-copy"; }; then return; fi
  fi
  echo "hpckit: $HPCKIT_RUN_ID was withdrawn or resumed, has started before, or is on storage that this node cannot write." >&2
  exit 1
}

hpckit_announce_resume() { echo "hpckit: resumed, on ${SLURM_JOB_NODELIST:-$HOSTNAME}."; }

# Runs the experiment of a job that gets no warning, and leaves its exit code in hpckit_status.
# Slurm may signal only this shell, so the experiment gets a process group to pass TERM on to.
# The whole group is waited for, because a wrapper script dies at once while its program may still be saving.
hpckit_run_unwarned() {
  hpckit_note_start
  hpckit_count_attempt
  set -m
  HPCKIT_ATTEMPT=$hpckit_attempt hpckit_start </dev/null &
  hpckit_pid=$!
  set +m
  trap 'hpckit_note signal TERM; hpckit_ending=1; kill -TERM -- "-$hpckit_pid"
    while kill -0 -- "-$hpckit_pid" 2>/dev/null; do sleep 0.2; done' TERM
  hpckit_start_monitor
  wait "$hpckit_pid" 2>/dev/null
  hpckit_status=$?
  # A TERM for the whole job may reach this shell last.
  if ((hpckit_status == 143)) && ! tail -n 1 "$hpckit_events" | grep -q ' signal '; then sleep 0.5; fi
}

# Bash runs a trap only once the program has ended, which gives the program time to save.
hpckit_wait_on_term() { trap 'exit 143' TERM; }

hpckit_enter_frozen_code() {
  hpckit_load_secrets_file
  hpckit_files start # This fills the working folder, or fails if a file is not as it was submitted.
  unset HPCKIT_RUN_DOTENV
  if [[ -L $hpckit_tree/.venv ]]; then export UV_NO_SYNC=1; fi # uv would point the live venv at this copy.
  HPCKIT_RUN_CODE=$(cd -P "$hpckit_tree" && pwd) # The editable installs of a built env import from here.
  export HPCKIT_RUN_CODE GIT_CEILING_DIRECTORIES=${HPCKIT_RUN_DIR%/runs/*}/runs # The storage may be in another repository.
  cd "$hpckit_tree${hpckit_subfolder:+/$hpckit_subfolder}" || exit
  # shellcheck source=/dev/null
  source "$BASH_ENV"
  if [[ -d $SLURM_SUBMIT_DIR ]]; then SLURM_SUBMIT_DIR=$(cd "$SLURM_SUBMIT_DIR" && pwd); fi # That `cd` leads into the copy.
}

# Gives a rerun the variables of the run that it repeats. A name with no value was not set there.
hpckit_restore_variables() {
  local hpckit_word
  for hpckit_word in "${hpckit_restored[@]}"; do
    if [[ $hpckit_word == *=* ]]; then export "${hpckit_word?}"; else unset "$hpckit_word"; fi
  done
}

hpckit_require_secrets() {
  local hpckit_name
  for hpckit_name in "${hpckit_secrets[@]}"; do
    if [[ ${!hpckit_name} ]]; then continue; fi
    echo "hpckit: $hpckit_name did not reach the job. If the site drops variables, set site.secrets to file in the config." >&2
    exit 1
  done
}

# $1 is start, check or tidy.
hpckit_files() {
  local python
  for python in "$hpckit_python" python3; do # A node may not see the first, or may have another kind of CPU.
    if "$python" -ESc '' 2>/dev/null; then
      "$python" -ES "$hpckit_runtime/_hpckit_tree.py" "$1" "$HPCKIT_RUN_MANIFEST" "$HPCKIT_RUN_DIR"
      return
    fi
  done
  echo "hpckit: this node has no python3, which is needed to copy the frozen code." >&2
  return 1
}

# Prints PATH, with the job's own copy in front of each folder of the live project.
hpckit_frozen_path() (
  set -f
  IFS=: path=''
  cd -P "$hpckit_tree" && tree=$PWD
  for entry in $PATH; do
    if [[ $entry == /* ]] && builtin cd -P "$entry" && [[ $PWD/ == "$HPCKIT_RUN_PROJECT"/* ]] &&
      cd -P "$tree${PWD#"$HPCKIT_RUN_PROJECT"}" && [[ $PWD/ == "$tree"/* ]]; then path+=$PWD:; fi
    path+=$entry:
  done 2>/dev/null
  printf %s "${path%:}"
)

# hpckit's sitecustomize records the packages when Python starts.
hpckit_record_packages() {
  if type -P python >/dev/null; then python -c ''; fi
}

# With no route out, Weights & Biases would hang. sitecustomize finds out about a firewall.
hpckit_set_wandb_mode() {
  if [[ -r /proc/net/route && ! ${WANDB_MODE-}${WANDB_BASE_URL-}${https_proxy-}${HTTPS_PROXY-} ]] &&
    ! grep -qE '^\S+\s00000000\s' /proc/net/route; then
    export WANDB_MODE=offline WANDB_DIR=${WANDB_DIR:-$HPCKIT_RUN_DIR}
  fi
}

# A program that succeeded still fails if a file that it shares with the project has changed.
hpckit_end_attempt() {
  trap '' TERM
  if [[ $hpckit_dotenv_folder ]]; then rm -f "$hpckit_dotenv_folder/$HPCKIT_RUN_ID".env.*; fi
  if ((!hpckit_status)) && [[ ! $hpckit_pause && ($hpckit_has_shared_files || -e $HPCKIT_RUN_DIR/hpckit-missed) ]]; then
    hpckit_files check || hpckit_status=1
  fi
  hpckit_note exit "$hpckit_status"
  hpckit_end_samplers
}

hpckit_push_results() {
  if tail -n 2 "$hpckit_events" | grep -q ' signal '; then return; fi # A job that is being ended has no time for it.
  hpckit_note pushing "$hpckit_push"
  (
    hpckit_load_secrets_file
    trap - TERM
    exec "$hpckit_python" -I -X utf8 "$hpckit_archive" hpckit.core.push_from_job "$HPCKIT_RUN_DIR"
  ) </dev/null 2>/dev/null || echo "hpckit: not pushed from this node. \`hpckit wait\` or \`hpckit results pull\` will do it."
}

# The trials of a sweep share one file of secrets.
hpckit_close_run() {
  if [[ $hpckit_secrets_file && ! $hpckit_is_trial ]]; then rm -f "$hpckit_secrets_file"; fi
  hpckit_files tidy &>/dev/null
}

# With `set -e`, a line of `setup` that fails ends the job without a word. This names the line, but not its text, which
# may hold a secret. It must be on the line before `setup`.
hpckit_name_failing_line() {
  hpckit_setup_start=${BASH_LINENO[0]} hpckit_setup_shell=$BASHPID
  set -E
  trap 'hpckit_report_failing_line "$?"' ERR
}

# shellcheck disable=SC2317,SC2329 # A trap calls it.
hpckit_report_failing_line() {
  local depth=1
  if [[ $- != *e* || $BASHPID != "$hpckit_setup_shell" ]]; then return 0; fi
  while [[ ${FUNCNAME[depth]:-hpckit_experiment} != hpckit_experiment ]]; do depth=$((depth + 1)); done
  echo "hpckit: line $((BASH_LINENO[depth - 1] - hpckit_setup_start)) of \`setup\` failed with code $1, and \`set -e\` has ended the job." >&2
  trap - ERR
}

hpckit_end_setup() {
  if [[ $(trap -p ERR) == *hpckit_report_failing_line* ]]; then trap - ERR; set +E; fi
}
