# shellcheck shell=bash disable=SC2154
# Activating the experiment's Python environment. Each hpckit_use_ function takes one name or folder.
# Those that run the hooks of packages shift it away first, because a sourced file would get it as its own argument.

# Drops what the submitting shell's env and ~/.local would add. With the argument `conda`, conda itself stays on PATH.
hpckit_isolate() {
  local other
  for other in "$VIRTUAL_ENV" "$CONDA_PREFIX"; do
    if [[ ! $other || ($1 == conda && -x $other/bin/conda) ]]; then continue; fi
    PATH=$(tr : '\n' <<<"$PATH" | grep -vxF "$other/bin" | paste -sd: -)
    if [[ $LD_LIBRARY_PATH ]]; then
      LD_LIBRARY_PATH=$(tr : '\n' <<<"$LD_LIBRARY_PATH" | { grep -vF "$other/" || true; } | paste -sd: -)
    fi
  done
  unset -f python python3
  unset PYTHONHOME VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV CONDA_SHLVL
  export PYTHONNOUSERSITE=1
  # shellcheck disable=SC2034 # It matters only to a job with modules.
  hpckit_is_isolated=1
}

# A batch shell has no `conda` function, so this finds the program and asks it for the lines that activate.
hpckit_use_conda() {
  local hpckit_env=$1 hpckit_tool hpckit_lines
  shift
  for hpckit_tool in "$CONDA_EXE" "$MAMBA_EXE" conda mamba micromamba "${hpckit_conda_program-}" \
    {~,/opt}/{miniforge3,miniconda3,anaconda3,conda}/bin/conda ~/.local/bin/micromamba; do
    hpckit_tool=$(type -P "$hpckit_tool") && break
  done
  case $hpckit_tool in
    *mamba) hpckit_lines=$("$hpckit_tool" shell activate --shell bash "$hpckit_env") ;;
    ?*) hpckit_lines=$("$hpckit_tool" shell.posix activate "$hpckit_env") ;;
    *) echo "No conda, mamba or micromamba was found. Add one to PATH, or to the modules." >&2; exit 1 ;;
  esac
  eval "$hpckit_lines"
  [[ -d $CONDA_PREFIX/conda-meta ]] || { echo "There is no conda env called $hpckit_env. Make it first." >&2; exit 1; }
}

hpckit_use_venv() {
  [[ -x $1/bin/python ]] || { echo "There is no venv at $1. Make it first." >&2; exit 1; }
  export VIRTUAL_ENV=$1 PATH=$1/bin:$PATH
}

# A node needs no conda for an env that hpckit has built.
hpckit_use_built_conda() {
  local hpckit_hook
  hpckit_require_built_env "$1"
  export CONDA_PREFIX=$1 CONDA_DEFAULT_ENV=$1 PATH=$1/bin:$PATH
  shift
  set +eu # The hooks of packages read unset variables, and expect to continue after a command fails.
  for hpckit_hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    if [[ -f $hpckit_hook ]]; then source "$hpckit_hook"; fi
  done
  set -e +u
}

hpckit_use_built_venv() {
  hpckit_require_built_env "$1"
  export VIRTUAL_ENV=$1 UV_PROJECT_ENVIRONMENT=$1 UV_NO_SYNC=1 PATH=$1/bin:$PATH
}

hpckit_require_built_env() {
  if [[ -f $1/hpckit-env.json ]]; then return; fi
  echo "hpckit: the built environment is gone, or this node cannot see it. Submit, or run hpckit prepare, again." >&2
  exit 1
}

# $1 names an env that hpckit ships. Unless that one is active already, the user may have an env of the same name.
hpckit_use_shipped_conda() {
  if [[ -f $CONDA_PREFIX/hpckit-env.json ]]; then return; fi
  trap hpckit_unprepared EXIT
  hpckit_use_conda "$1"
  trap - EXIT
}

# `hpckit prepare` writes this file. It says where the built env, the models and the data sets are.
hpckit_load_prepared() {
  # shellcheck source=/dev/null
  if [[ -f $hpckit_prepared_file ]]; then source "$hpckit_prepared_file"; else hpckit_unprepared; fi
}

# Without the lock file $1, the project does not use an env that hpckit ships, and needs no `hpckit prepare`.
hpckit_load_prepared_if_locked() {
  # shellcheck source=/dev/null
  if [[ -f $hpckit_prepared_file ]]; then source "$hpckit_prepared_file"; elif [[ -f $1 ]]; then hpckit_unprepared; fi
}

# A colleague who has the models in a Hugging Face cache needs no `hpckit prepare`. A model is REPO@REVISION, after
# its --include and --exclude. The job gets a cache of its own, in which each branch is at the commit in $hpckit_pins.
hpckit_use_cached_models() {
  local cache=${HF_HUB_CACHE:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/hub} view=$HPCKIT_RUN_DIR/hpckit-models
  local model revision folder commit missing=() includes=() excludes=()
  if [[ -f $hpckit_prepared_file ]]; then return; fi
  for model; do
    case $model in
      --include=*) includes+=("${model#*=}"); continue ;;
      --exclude=*) excludes+=("${model#*=}"); continue ;;
    esac
    revision=${model#*@} model=${model%@*}
    folder=models--${model//\//--}
    commit=$({ grep -sF "\"huggingface:models/$model@$revision\"" "$hpckit_pins" || echo "$revision"; } | grep -oE '[0-9a-f]{40}' | tail -n 1) ||
      commit=$(cat "$cache/$folder/refs/$revision" 2>/dev/null) || true
    hpckit_check_snapshot
    includes=() excludes=()
    if ((${#missing[@]})); then continue; fi
    mkdir -p "$(dirname "$view/$folder/refs/$revision")"
    ln -sfn "$cache/$folder/snapshots" "$view/$folder/snapshots"
    printf %s "$commit" >"$view/$folder/refs/$revision"
    [[ -e $view/$folder/refs/main ]] || printf %s "$commit" >"$view/$folder/refs/main"
  done
  if ((${#missing[@]})); then
    printf '%s\n' "The cache $cache may lack files of a model. Run this once, where there is internet:" "${missing[@]}" \
      "If you have hpckit, this does the same: $hpckit_prepare_command" >&2
    exit 1
  fi
  for folder in "$cache"/*--*; do [[ -e $view/${folder##*/} ]] || ln -s "$folder" "$view"; done
  unset TRANSFORMERS_CACHE PYTORCH_TRANSFORMERS_CACHE SENTENCE_TRANSFORMERS_HOME
  export HF_HUB_CACHE=$view HPCKIT_RUN_HF_HUB_CACHE=$view HF_HUB_OFFLINE=1 HPCKIT_RUN_CACHES=$cache
}

# Adds a command to `missing`, unless the snapshot is whole. A download may have been cut short, and AutoConfig fetches
# no weights. The cache may have no list of a commit's files. Then weights are enough, or the mark of that command.
hpckit_check_snapshot() {
  local snapshot=$cache/$folder/snapshots/$commit mark file weights pattern options command='' is_whole=''
  mark=$cache/$folder/hpckit-whole-$(echo "$commit ${includes[*]-} / ${excludes[*]-}" | sha256sum | cut -c -16)
  while IFS= read -r file; do
    if ! hpckit_matches "$file" "${includes[@]:-*}" || hpckit_matches "$file" "${excludes[@]-}"; then continue; fi
    if [[ ! -e $snapshot/$file ]]; then is_whole=no; break; fi
    is_whole=yes
  done < <(cat "$cache/$folder"/{trees,hpckit}/"$commit.json" 2>/dev/null | tr -d '\n' |
    grep -oE '"[^"]+": *\{ *"size"|\["[^"]+", [0-9]' | cut -d '"' -f 2)
  if [[ ! $is_whole && -d $snapshot && ! $(find "$snapshot" -xtype l) ]]; then
    weights=$(find -L "$snapshot" -regextype posix-extended -regex '.*\.(safetensors|bin|pth?|ckpt|gguf|onnx|h5|msgpack)')
    if [[ -f $mark || ($weights && ! $(find "$cache/$folder" -name '*.incomplete')) ]]; then is_whole=yes; fi
  fi
  if [[ $commit && $is_whole == yes ]]; then return; fi
  options="--revision ${commit:-$revision} --cache-dir $(printf %q "$cache")"
  for pattern in "${excludes[@]-}"; do options+=${pattern:+ --exclude $(printf %q "$pattern")}; done
  for pattern in "${includes[@]-}"; do # An old `hf` takes only the last --include.
    command+="hf download $model $options${pattern:+ --include $(printf %q "$pattern")} && "
  done
  missing+=("  ${command}touch $(printf %q "$mark")")
}

# Tells whether the path $1 matches one of the other arguments, or is in such a folder.
hpckit_matches() {
  local pattern
  for pattern in "${@:2}"; do
    # shellcheck disable=SC2053 # It is meant as a pattern.
    if [[ $1 == $pattern || $1 == ${pattern%/}/* ]]; then return 0; fi
  done
  return 1
}

# A program that names no revision must get its own trial's. Each argument is REPO@REVISION. The trials that have the
# same arguments share a folder of links, in which `main` is that revision.
hpckit_choose_revisions() {
  local model folder draft own
  own=$HF_HUB_CACHE-$(echo "$*" | sha256sum | cut -c -16)
  if [[ ! -d $own ]]; then
    draft=$(mktemp -d "$own.XXXXXX")
    for model; do
      folder=${model%@*} folder=models--${folder//\//--}
      cp -RPn "$HF_HUB_CACHE/$folder" "$draft"
      cp "$HF_HUB_CACHE/$folder/refs/${model#*@}" "$draft/$folder/refs/main"
    done
    for folder in "$HF_HUB_CACHE"/*--*; do [[ -e $draft/${folder##*/} ]] || ln -s "$folder" "$draft"; done
    mv -T "$draft" "$own" 2>/dev/null || rm -r "$draft"
  fi
  export HF_HUB_CACHE=$own HPCKIT_RUN_HF_HUB_CACHE=$own
}

# The file from `hpckit prepare` also calls this, so the name must not change.
hpckit_unprepared() {
  echo "This clone is not ready for the job, or has changed since. Run this once, where there is internet: $hpckit_prepare_command" >&2
  exit 1
}
