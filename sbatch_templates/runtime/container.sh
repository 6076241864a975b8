# shellcheck shell=bash disable=SC2034,SC2154
# Running the experiment in a container. The script stays on the host, where it can call Slurm, and only the
# experiment's own lines run inside. The two sides signal each other through files in hpckit_container_folder.

# $1 is the image's file. The shell that submitted the job must not choose the container's Python or its folders.
hpckit_use_container() {
  [[ -e $1 ]] || { echo "There is no image $1, or this node cannot see it." >&2; exit 1; }
  hpckit_image=$1
  if [[ $hpckit_project ]]; then hpckit_project_folder=$(cd -P "$hpckit_project" && pwd); fi
  unset {APPTAINER,SINGULARITY}_{CLEANENV,CONTAIN,CONTAINALL,COMPAT,PWD,CWD,HOME}
  unset PYTHONHOME PYTHONUSERBASE VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV CONDA_SHLVL XDG_{CACHE,CONFIG,DATA,STATE}_HOME
}

hpckit_use_built_container() {
  hpckit_require_built_env "$1"
  hpckit_use_container "$1"/image.*
}

# Saves the bash on its standard input as the container's hpckit_experiment, and sets hpckit_enter. Those are the
# words that come before a command to run it inside. With Pyxis, they start with options for srun.
hpckit_write_container_script() {
  local hpckit_name
  if [[ $HPCKIT_RUN_DIR ]]; then
    hpckit_container_folder=$HPCKIT_RUN_DIR/hpckit-container
  else
    hpckit_container_folder=$(mktemp -d)
    trap 'rm -rf "$hpckit_container_folder"' EXIT
  fi
  mkdir -p "$hpckit_container_folder"
  chmod 700 "$hpckit_container_folder" # Tools keep their tokens in a home.
  if [[ $HPCKIT_RUN_DRAFT_HOME ]]; then # This is `prepare`, whose home is kept for the jobs.
    ln -s "$HPCKIT_RUN_DRAFT_HOME" "$hpckit_container_folder/home"
  elif [[ $HPCKIT_RUN_PREPARED_HOME && ! -e $hpckit_container_folder/home ]]; then
    hpckit_copy_prepared_home
  fi
  mkdir -p "$hpckit_container_folder/home"
  if [[ $hpckit_launcher ]] && hpckit_needs_srun; then hpckit_host_starts_ranks=1; fi
  hpckit_choose_runtime
  {
    echo 'shopt -s extglob'
    for hpckit_name in $(compgen -v hpckit_); do declare -p "$hpckit_name"; done
    for hpckit_name in $(compgen -A function hpckit_ | grep -vx hpckit_experiment); do declare -f "$hpckit_name"; done
    printf 'hpckit_experiment() {\n%s\n}\nhpckit_start_inside "$@"\n' "$(cat)"
  } >"$hpckit_container_folder/script.sh"
}

# The home starts with what `prepare` has written to its own. A file of more than 1 MB is a link, and is read-only.
hpckit_copy_prepared_home() {
  local draft
  [[ -d $HPCKIT_RUN_PREPARED_HOME ]] || { echo "hpckit: the home of \`prepare\` is gone. Submit, or run hpckit prepare, again." >&2; exit 1; }
  draft=$(mktemp -d "$hpckit_container_folder/home.XXXXXX")
  cp -RPs "$HPCKIT_RUN_PREPARED_HOME/." "$draft"
  (cd "$HPCKIT_RUN_PREPARED_HOME" && find . ! -type d -size -1025k -print0 | xargs -0r cp -Pp --remove-destination --parents -t "$draft")
  mv -T "$draft" "$hpckit_container_folder/home"
}

# Of the paths in the home on its standard input, prints those that are not as `prepare` left them.
hpckit_without_prepared_files() {
  local path original
  while IFS= read -rd '' path; do
    original=$HPCKIT_RUN_PREPARED_HOME/$path
    if [[ ! $HPCKIT_RUN_PREPARED_HOME || $path -nt $original || $path -ot $original ]]; then printf '%s\0' "$path"; fi
  done
}

# Runs the function $1 of the container's script, on this node.
hpckit_in_container() {
  local step=()
  hpckit_keep_variables CUDA_VISIBLE_DEVICES
  if [[ $hpckit_runtime_name == pyxis ]]; then
    step=(env -u SLURM_GPUS srun --overlap --nodes=1 --ntasks=1 --ntasks-per-node=1 "--nodelist=$SLURMD_NODENAME"
      "--cpus-per-task=${SLURM_CPUS_ON_NODE:-1}" --cpu-bind=none --mpi=none --export=ALL --quiet)
    if [[ -t 0 ]]; then step+=(--pty); fi
  fi
  "${step[@]}" "${hpckit_enter[@]}" bash "$hpckit_container_folder/script.sh" "$@"
}

# Runs the experiment in the container, and exits with its code. The runtime gets a process group of its own, because
# a TERM for it would not reach the program, or would kill it at once.
hpckit_run_container() {
  local hpckit_pid hpckit_result hpckit_server=''
  set +e
  rm -f "$hpckit_container_folder"/{ending,ranks}
  trap ': >>"$hpckit_container_folder/ending"' TERM INT
  set -m
  if [[ $hpckit_host_starts_ranks ]]; then
    mkfifo "$hpckit_container_folder/ranks" || exit
    hpckit_serve_ranks &
    hpckit_server=$!
  fi
  (trap : TERM; hpckit_in_container hpckit_supervise "$@") </dev/null &
  hpckit_pid=$!
  set +m
  while wait "$hpckit_pid"; hpckit_result=$?; kill -0 "$hpckit_pid" 2>/dev/null; do :; done
  if [[ $hpckit_server ]]; then kill -- "-$hpckit_server" 2>/dev/null; fi
  # What the program has written in its home is an output. Hidden files are caches and tokens.
  # shellcheck disable=SC2016 # The inner bash expands these.
  (cd "$hpckit_container_folder/home" && find . -path './.*' -prune -o -type f -size +0 -print0 | hpckit_without_prepared_files |
    xargs -0r bash -c 'mkdir -p "$0" && { cp -plf --parents -t "$0" "$@" || cp -pf --parents -t "$0" "$@"; }' "$HPCKIT_RUN_DIR/home")
  exit "$hpckit_result"
}

# A container cannot call srun. So the host waits until `setup` has run inside, and then starts the ranks.
hpckit_serve_ranks() {
  local hpckit_state
  IFS= read -rd '' hpckit_state <"$hpckit_container_folder/ranks" || exit
  trap : TERM
  hpckit_keep_variables
  hpckit_host_starts_ranks=''
  hpckit_start_nodes
  while wait "$!"; hpckit_result=$?; kill -0 "$!" 2>/dev/null; do :; done
  echo "$hpckit_result" >"$hpckit_container_folder/ranks"
}

# Each window of a debug session, and each SSH connection to it, enters the container and runs `setup` there.
hpckit_choose_container_shell() {
  {
    sed '$d' "$hpckit_container_folder/script.sh"
    printf 'cd %q\n' "$PWD"
    cat <<'END'
if [[ $SSH_ORIGINAL_COMMAND == internal-sftp ]]; then
  for server in /usr/lib{,exec}/{open,}ssh/sftp-server; do if [[ -x $server ]]; then exec "$server"; fi; done
fi
hpckit_in_container hpckit_run_strictly "$SSH_ORIGINAL_COMMAND"
END
  } >"$hpckit_private/container"
  hpckit_shell="bash $hpckit_private/container"
  hpckit_sshd_settings+=("ForceCommand $hpckit_shell")
}

# $1 is the command of an SSH connection, if there is one.
# shellcheck disable=SC2317,SC2329 # The container's shell calls it.
hpckit_start_container_shell() {
  export SHELL=$BASH
  exec >&9 9>&-
  if [[ $1 ]]; then exec bash -c "$1"; fi
  unset PROMPT_COMMAND
  PS1='(container) \w\$ ' exec bash --norc
}
