# shellcheck shell=bash disable=SC2034,SC2154
# The command that enters a container: its runtime, its mounts and its variables.

hpckit_choose_runtime() {
  local mount source target mode program mounts=()
  hpckit_find_mounts
  program=$(type -P apptainer singularity | head -n 1) || true
  if [[ $hpckit_image == *.sq*sh* && $SLURM_CLUSTER_NAME && $(srun --help) == *--container-image* ]]; then
    hpckit_runtime_name=pyxis
    hpckit_enter=("--container-image=$hpckit_image" --no-container-{mount-home,remap-root,entrypoint} --container-readonly
      "--container-mounts=$(IFS=,; echo "${mounts[*]// /\\040}"),/tmp")
  elif [[ $hpckit_image == *.sq*sh* ]] && type -P enroot >/dev/null; then
    echo 'exec "$@"' >"$hpckit_container_folder/rc" # The image's own would start its entry point.
    hpckit_keep_image_mounted "$PATH"
    hpckit_enter=(env "PATH=$hpckit_container_folder:$PATH" ENROOT_MOUNT_HOME=n enroot start --rc "$hpckit_container_folder/rc" --mount /tmp)
    for mount in "${mounts[@]// /\\040}"; do
      IFS=: read -r source target mode <<<"$mount"
      hpckit_enter+=(--mount "$source:$target:x-create=auto,rbind${mode:+,$mode}")
    done
    for mount in HPCKIT_RUN_KEPT $(compgen -e | grep -vxE '(LD_LIBRARY_)?PATH'); do hpckit_enter+=(--env "$mount"); done
    hpckit_enter+=("$hpckit_image")
  elif [[ $program ]]; then
    hpckit_enter=(env "PATH=$hpckit_container_folder:$PATH" "$program" --silent)
    hpckit_keep_apptainer_mounted "$program"
    hpckit_enter+=(exec --no-mount "home,cwd" --pwd /)
    if [[ $hpckit_has_gpus && -e /dev/kfd ]]; then hpckit_enter+=(--rocm); elif [[ $hpckit_has_gpus ]]; then hpckit_enter+=(--nv); fi
    for mount in "${mounts[@]}"; do
      IFS=: read -r source target mode <<<"${mount//\"/\"\"}"
      if [[ $mount == *,* ]]; then hpckit_enter+=(--mount "type=bind,\"src=$source\",\"dst=$target\"${mode:+,$mode}"); else hpckit_enter+=(--bind "$mount"); fi
    done
    hpckit_enter+=("$hpckit_image")
  else
    echo "This node has no Apptainer, Singularity or Pyxis to run $hpckit_image with. List its module under \`modules\`." >&2
    exit 1
  fi
  # shellcheck disable=SC2016 # The container's bash expands these.
  hpckit_enter+=(bash -c 'eval "$(echo "$HPCKIT_RUN_KEPT" | base64 -d)"; exec "$@"' hpckit)
}

# Slurm may send TERM to every process of a job. The programs that serve the image would then end, and with them the
# save. So each one that is on the search path $1 gets a wrapper that ignores TERM.
hpckit_keep_image_mounted() {
  local name program
  for name in squashfuse_ll squashfuse fuse-overlayfs; do
    program=$(PATH=$1 type -P "$name") || continue
    printf '#!/bin/bash\ntrap "" TERM\nexec %q "$@"\n' "$program" >"$hpckit_container_folder/$name"
    chmod +x "$hpckit_container_folder/$name"
  done
}

# Apptainer, which is $1, prefers its own copies of those programs to PATH. So it gets the site's settings with the
# wrappers first in `binary path`. A setuid installation takes no other settings, and a comma would split the value.
# shellcheck disable=SC2016 # Apptainer expands $PATH in that setting.
hpckit_keep_apptainer_mounted() {
  local facts own settings search
  facts=$("$1" buildcfg 2>/dev/null) || true
  own=$(sed -n 's/^LIBEXECDIR=//p' <<<"$facts")/apptainer/bin
  settings=${APPTAINER_CONFIG_FILE:-$(sed -n 's/^APPTAINER_CONF_FILE=//p' <<<"$facts")}
  if [[ $facts != *APPTAINER_SUID_INSTALL=0* || ! -r $settings || $hpckit_container_folder == *,* ]]; then
    hpckit_keep_image_mounted "$PATH"
    return
  fi
  search=$(sed -nE 's/^\s*binary path\s*=\s*//p' "$settings" | head -n 1)
  search=${search:-'$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'}
  if [[ $search != *'$PATH:'* ]]; then search='$PATH:'$search; fi # Without it, the own copies always come first.
  hpckit_keep_image_mounted "${search%%'$PATH:'*}$own:$PATH:${search#*'$PATH:'}"
  {
    sed -E '/^\s*binary path\s*=/d' "$settings"
    printf '\nbinary path = %s\n' "$hpckit_container_folder:$search"
  } >"$hpckit_container_folder/apptainer.conf"
  hpckit_enter+=(--config "$hpckit_container_folder/apptainer.conf")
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
    if [[ $source == /?* && -e $source && (${source%/} != "$HOME" || $path != "$TMPDIR") ]]; then by_target[$source]=$(realpath "$source"):$path; fi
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
  done < <(find "$hpckit_project_folder" -maxdepth 3 -name '.?*' ! -path "$hpckit_project_folder" -type d -prune -o -type l -print0 2>/dev/null)
}

# An image's variables replace those of the host. So these go along as text, and are set again inside, with
# hpckit_state. The text is encoded, because Enroot passes only the first line of a value.
hpckit_keep_variables() {
  local hpckit_name
  HPCKIT_RUN_KEPT=$({
    for hpckit_name in "${hpckit_kept[@]}" "$@" "${!HF_@}" MODELSCOPE_CACHE HOME BASH_ENV PYTHONUNBUFFERED MASTER_{ADDR,PORT} \
      {LOCAL_,}WORLD_SIZE ${hpckit_launcher:+OMP_NUM_THREADS}; do
      declare -p "$hpckit_name" 2>/dev/null || true
    done
    printf 'cd %q || exit\n%s\n' "$PWD" "$hpckit_state"
  } | base64 | tr -d '\n')
  export HPCKIT_RUN_KEPT
  if [[ $hpckit_image == *.sq*sh* ]]; then # Enroot adds the GPUs and their drivers only if it is asked to.
    export NVIDIA_VISIBLE_DEVICES=void NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}
    if [[ $hpckit_has_gpus ]]; then NVIDIA_VISIBLE_DEVICES=all; fi
  fi
}
