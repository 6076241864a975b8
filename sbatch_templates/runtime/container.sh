# shellcheck shell=bash disable=SC2154
# Running the experiment in a container. The script stays on the host, where it can call Slurm, and only the
# experiment's own lines run inside. The two sides signal each other through files in hpckit_container_folder.

# $1 is the image's file. The shell that submitted the job must not choose the container's Python or its folders.
hpckit_use_container() {
  [[ -e $1 ]] || { echo "There is no image $1, or this node cannot see it." >&2; exit 1; }
  hpckit_image=$1
  if [[ $hpckit_project ]]; then hpckit_project_folder=$(cd -P "$hpckit_project" && pwd); fi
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
  mkdir -p "$hpckit_container_folder/home"
  chmod 700 "$hpckit_container_folder" # Tools keep their tokens in a home.
  if [[ $hpckit_launcher ]] && hpckit_needs_srun; then hpckit_host_starts_ranks=1; fi
  hpckit_choose_runtime
  {
    echo 'shopt -s extglob'
    for hpckit_name in $(compgen -v hpckit_); do declare -p "$hpckit_name"; done
    for hpckit_name in $(compgen -A function hpckit_ | grep -vx hpckit_experiment); do declare -f "$hpckit_name"; done
    printf 'hpckit_experiment() {\n%s\n}\nhpckit_start_inside "$@"\n' "$(cat)"
  } >"$hpckit_container_folder/script.sh"
}

hpckit_choose_runtime() {
  local mount source target mode program mounts=()
  hpckit_find_mounts
  program=$(type -P apptainer singularity | head -n 1) || true
  if [[ $hpckit_image == *.sq*sh* && $SLURM_CLUSTER_NAME && $(srun --help) == *--container-image* ]]; then
    hpckit_runtime_name=pyxis
    hpckit_enter=("--container-image=$hpckit_image" --no-container-{mount-home,remap-root,entrypoint} --container-readonly
      "--container-mounts=$(IFS=,; echo "${mounts[*]// /\\040}"),/tmp")
  elif [[ $hpckit_image == *.sq*sh* ]] && type -P enroot >/dev/null; then
    hpckit_enter=(env ENROOT_MOUNT_HOME=n enroot start --mount /tmp)
    for mount in "${mounts[@]// /\\040}"; do
      IFS=: read -r source target mode <<<"$mount"
      hpckit_enter+=(--mount "$source:$target:x-create=auto,rbind${mode:+,$mode}")
    done
    for mount in HPCKIT_RUN_KEPT $(compgen -e | grep -vxE '(LD_LIBRARY_)?PATH'); do hpckit_enter+=(--env "$mount"); done
    hpckit_enter+=("$hpckit_image")
  elif [[ $program ]]; then
    hpckit_keep_image_mounted
    hpckit_enter=(env "PATH=$hpckit_container_folder:$PATH" "$program" --silent exec --no-mount "home,cwd" --pwd /)
    if [[ $hpckit_has_gpus && -e /dev/kfd ]]; then hpckit_enter+=(--rocm); elif [[ $hpckit_has_gpus ]]; then hpckit_enter+=(--nv); fi
    for mount in "${mounts[@]}"; do hpckit_enter+=(--bind "${mount//,/\\,}"); done
    hpckit_enter+=("$hpckit_image")
  else
    echo "This node has no Apptainer, Singularity or Pyxis to run $hpckit_image with. List its module under \`modules\`." >&2
    exit 1
  fi
  # shellcheck disable=SC2016 # The container's bash expands these.
  hpckit_enter+=(bash -c 'eval "$HPCKIT_RUN_KEPT"; exec "$@"' hpckit)
}

# Slurm may send TERM to every process of a job. The program that serves the image would then end, and with it the save.
hpckit_keep_image_mounted() {
  local program
  program=$(type -P squashfuse_ll) || return 0
  printf '#!/bin/bash\ntrap "" TERM\nexec %q "$@"\n' "$program" >"$hpckit_container_folder/squashfuse_ll"
  chmod +x "$hpckit_container_folder/squashfuse_ll"
}

# Fills `mounts` with SOURCE:TARGET[:ro], each folder before those inside it. An empty folder takes the home's place.
hpckit_find_mounts() {
  local path source target mode caches wanted=("$hpckit_container_folder" "${hpckit_shared[@]}" "${hpckit_mounts_if_present[@]}")
  local -A by_target=(["$HOME"]=$hpckit_container_folder/home:$HOME)
  IFS=: read -ra caches <<<"$HPCKIT_RUN_CACHES"
  wanted+=("${caches[@]}" "$HPCKIT_RUN_DIR" "$TMPDIR" "$SLURM_TMPDIR" "$HF_HOME" "$TORCH_HOME")
  if [[ $hpckit_project ]]; then hpckit_mount_live_project; fi
  for path in "${wanted[@]}"; do
    source=${path%:ro}
    if [[ $source == /?* && -e $source ]]; then by_target[$source]=$(realpath "$source"):$path; fi
  done
  for path in "${hpckit_mounts[@]}"; do
    IFS=: read -r source target mode <<<"$path"
    if [[ $target != /* ]]; then mode=$target target=$source; fi
    [[ -e $source ]] || { echo "This node has no $source to mount. Correct \`mounts\`." >&2; exit 1; }
    by_target[$target]=$(realpath "$source"):$target${mode:+:$mode}
  done
  while IFS= read -rd '' target; do
    mounts+=("${by_target[$target]}")
    [[ $target == "$HOME"/* ]] || continue
    path=$hpckit_container_folder/home${target#"$HOME"} # A runtime makes no mount point inside another mount.
    if [[ -d ${by_target[$target]%%:*} ]]; then mkdir -p "$path"; else mkdir -p "${path%/*}" && touch "$path"; fi
  done < <(printf '%s\0' "${!by_target[@]}" | LC_ALL=C sort -z)
}

# Adds the project to `wanted`, with the places that its links lead to. The image has its own system folders.
hpckit_mount_live_project() {
  local link target
  wanted+=("$hpckit_project_folder")
  while IFS= read -rd '' link; do
    target=$(cd "${link%/*}" && realpath -sm -- "$(readlink "$link")")
    if [[ ! $target =~ ^/(usr|s?bin|lib|lib64|etc|dev|proc|sys)(/|$) && $target/ != "$hpckit_project_folder"/* && $HOME/ != "${target%/}"/* ]]; then
      wanted+=("$target")
    fi
  done < <(find "$hpckit_project_folder" -maxdepth 2 -type l -print0 2>/dev/null)
}

# An image's variables replace those of the host. So these go along as text, and are set again inside.
hpckit_keep_variables() {
  local hpckit_name
  HPCKIT_RUN_KEPT=$(
    for hpckit_name in "${hpckit_kept[@]}" "$@" "${!HF_@}" MODELSCOPE_CACHE HOME BASH_ENV PYTHONUNBUFFERED MASTER_{ADDR,PORT} \
      {LOCAL_,}WORLD_SIZE ${hpckit_launcher:+OMP_NUM_THREADS}; do
      declare -p "$hpckit_name" 2>/dev/null || true
    done
    printf 'cd %q || exit\n' "$PWD"
  )
  export HPCKIT_RUN_KEPT
  if [[ $hpckit_image == *.sq*sh* ]]; then # Enroot adds the GPUs and their drivers only if it is asked to.
    export NVIDIA_VISIBLE_DEVICES=void NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}
    if [[ $hpckit_has_gpus ]]; then NVIDIA_VISIBLE_DEVICES=all; fi
  fi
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
  (cd "$hpckit_container_folder/home" && find . -path './.*' -prune -o -type f -size +0 -print0 |
    xargs -0r bash -c 'mkdir -p "$0" && { cp -plf --parents -t "$0" "$@" || cp -pf --parents -t "$0" "$@"; }' "$HPCKIT_RUN_DIR/home")
  exit "$hpckit_result"
}

# A container cannot call srun. So the host waits until `setup` has run inside, and then starts the ranks.
hpckit_serve_ranks() {
  local hpckit_state
  IFS= read -rd '' hpckit_state <"$hpckit_container_folder/ranks" || exit
  trap : TERM
  hpckit_keep_variables
  HPCKIT_RUN_KEPT+=$'\n'$hpckit_state hpckit_host_starts_ranks=''
  hpckit_start_nodes
  while wait "$!"; hpckit_result=$?; kill -0 "$!" 2>/dev/null; do :; done
  echo "$hpckit_result" >"$hpckit_container_folder/ranks"
}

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
