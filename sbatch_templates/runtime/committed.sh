# shellcheck shell=bash disable=SC2154
# What only a committed script does, because no hpckit has done it before the job starts.

# Change a var with `sbatch THIS_FILE NAME=VALUE`, or with `--export=ALL,NAME=VALUE`. A variable of your shell does not.
hpckit_read_arguments() {
  local hpckit_name hpckit_word hpckit_value hpckit_exported hpckit_words=()
  IFS=, read -ra hpckit_exported <<<"$SLURM_EXPORT_ENV"
  for hpckit_word in "${hpckit_exported[@]}"; do
    hpckit_name=${hpckit_word%%=*}
    # A name such as optim.lr can only be meant as a var. Bash has no variable for it, but passes it on to printenv.
    if [[ " ${hpckit_vars[*]-} " == *" $hpckit_name "* || $hpckit_word =~ ^[[:alnum:]_]*[+~./@-][[:alnum:]_+./@-]*= ]] &&
      hpckit_value=$(printenv -- "$hpckit_name"); then
      hpckit_words+=("$hpckit_name=$hpckit_value")
    fi
  done
  hpckit_overrides=()
  for hpckit_word in "${hpckit_words[@]}" "$@"; do
    hpckit_name=${hpckit_word%%=*}
    if [[ ! $hpckit_word =~ ^[^=\ ]+= || " ${hpckit_vars[*]-} " != *" $hpckit_name "* ]]; then
      if [[ $hpckit_takes_arguments ]]; then continue; fi
      echo "'$hpckit_word' sets no var. Write NAME=VALUE, for one of: ${hpckit_vars[*]:-(none)}." >&2
      exit 2
    elif [[ " ${hpckit_fixed_vars[*]-} " == *" $hpckit_name "* ]]; then
      echo "$hpckit_name is swept, or chooses what is prepared. Render again with -s $hpckit_word." >&2
      exit 2
    fi
    if [[ $hpckit_name == *[^[:alnum:]_]* ]]; then # as `shell_name` in hpckit does
      hpckit_name=HPCKIT_RUN_ARG_$(printf %s "$hpckit_name" | od -An -vtx1 | tr -d ' \n')
    fi
    hpckit_overrides+=("$hpckit_name=${hpckit_word#*=}")
  done
}

hpckit_override_vars() {
  local hpckit_word
  for hpckit_word in "${hpckit_overrides[@]}"; do export "${hpckit_word?}"; done
}

# Paths are relative to the experiment's folder, but the job may be submitted from the top of the project.
hpckit_enter_subfolder() {
  if [[ -f $hpckit_subfolder/$hpckit_file ]]; then cd "./$hpckit_subfolder" || exit; fi
}

# A secret comes from the environment, else from the first .env that has it.
hpckit_read_secrets() {
  local hpckit_name
  for hpckit_name in "${hpckit_secrets[@]}"; do
    hpckit_read_secret .env "$hpckit_name"
    if [[ $hpckit_to_project ]]; then hpckit_read_secret "$hpckit_to_project/.env" "$hpckit_name"; fi
    [[ ${!hpckit_name} ]] || { echo "$hpckit_name is not set. Export it, or add it to .env." >&2; exit 1; }
  done
}

# Exports the value that the file $1 gives to the variable $2, unless that is set already.
hpckit_read_secret() {
  local hpckit_value
  [[ -z ${!2} && -f $1 ]] || return 0
  hpckit_value=$(export LC_ALL=C; tr -d '\0' <"$1" | tr '\r' '\n' | sed -nE "
    /^[^#[:alnum:]_]*(export[[:blank:]]+)?${2}[[:blank:]]*=/!d
    s/^[^=]*=[[:blank:]]*(\"([^\"\\\\]*)\"|'([^'\\\\]*)')[[:blank:]]*(#.*)?$/\2\3/p; t
    s/[[:blank:]]+#.*//; s/[[:blank:]]+$//; s/^[^=]*=[[:blank:]]*//p" | tail -n 1)
  [[ $hpckit_value != [\"\']* ]] || { echo "$2 in $1 has several lines or a backslash. Export it instead." >&2; exit 1; }
  export "$2=$hpckit_value"
}

# HPCKIT_RESUME names the folder of a job that has ended, for this job to continue in.
hpckit_resume_folder() {
  if [[ $HPCKIT_RESUME ]]; then HPCKIT_RUN_DIR=$(CDPATH='' cd "$HPCKIT_RESUME" && pwd) HPCKIT_ATTEMPT=2; fi
  export HPCKIT_RUN_DIR HPCKIT_ATTEMPT=$((HPCKIT_ATTEMPT + SLURM_RESTART_COUNT))
}

# If a grid is larger than the site's MaxArraySize, submit it in parts, with --array and HPCKIT_FIRST_TRIAL.
hpckit_choose_trial() {
  hpckit_trial=$((SLURM_ARRAY_TASK_ID + ${HPCKIT_FIRST_TRIAL:-0}))
  ((hpckit_trial < hpckit_trials)) || exit 0
}
