# shellcheck shell=bash disable=SC2154
# The copy of the clone in which a task of a committed grid works. These functions run under `set -e`.
# The paths in hpckit_inputs, hpckit_outputs, hpckit_data_folders and hpckit_made are relative to the project.

# Each task works in its own copy of the clone, so that no two tasks write the same file.
hpckit_enter_own_copy() {
  local clone packages path
  clone=$(cd -P "${hpckit_to_project:-.}" && pwd)
  if [[ ! -d $HPCKIT_RUN_DIR/work ]]; then # A later attempt has it already.
    rm -rf "$HPCKIT_RUN_DIR/hpckit-copy"
    (cd "$clone" || exit; hpckit_copy_clone "$HPCKIT_RUN_DIR/hpckit-copy")
    mv "$HPCKIT_RUN_DIR/hpckit-copy" "$HPCKIT_RUN_DIR/work"
  fi
  # An editable install of the clone would import the clone's code, so the task's copy goes in front.
  for packages in "$(dirname "$(type -P python)")"/../lib/python3*/site-packages "$clone"/.venv/lib/python3*/site-packages; do
    while IFS= read -r path; do
      if [[ $path/ == "$clone"/* ]]; then export PYTHONPATH=$HPCKIT_RUN_DIR/work${path#"$clone"}${PYTHONPATH:+:$PYTHONPATH}; fi
    done < <(sed -nE "/^\//p; s#^MAPPING[^']*'[^']*': '([^']*)/[^/']*'.*#\1#p" "$packages"/{*.pth,__editable__*.py} 2>/dev/null || true)
  done
  export HPCKIT_RUN_CODE=$HPCKIT_RUN_DIR/work # for the editable installs of a built env
  cd "$HPCKIT_RUN_DIR/work${hpckit_subfolder:+/$hpckit_subfolder}" || exit
}

# Copies the clone, which is the working folder, to $1. The functions that it calls find that folder in `copy`.
hpckit_copy_clone() {
  local copy=$1 path paths target
  shopt -s nullglob
  shopt -u extglob
  mkdir "$copy"
  hpckit_copy_code
  # A link to a place outside the clone is treated as data. A link to a folder above the clone would be a loop.
  while IFS= read -rd '' path; do
    target=$(realpath -m -- "$path")
    if [[ $target/ != "$PWD"/* && $PWD != "${target%/}"/* && ! -e $path/pyvenv.cfg ]]; then hpckit_copy_data "$path"; fi
  done < <(find "$copy" -type l -printf '%P\0' | sort -z)
  for path in "${hpckit_data_folders[@]-}" "${hpckit_made[@]-}"; do hpckit_copy_data "$path"; done
  hpckit_find_paths "${hpckit_inputs[@]-}"
  for path in "${paths[@]}" .env ${hpckit_subfolder:+"$hpckit_subfolder/.env"} {*,.[!.]*}/pyvenv.cfg; do
    path=${path%/pyvenv.cfg}
    if [[ ! -e $path || $(dirname "$copy/$path") -ef $(dirname -- "$path") ]]; then continue; fi # It may be inside another input.
    hpckit_make_room "$path"
    ln -s "$PWD/$path" "$copy/$path"
  done
  hpckit_find_paths "${hpckit_outputs[@]-}"
  for path in "${paths[@]}"; do
    hpckit_make_room "$path"
    if [[ -d $path ]]; then mkdir "$copy/$path"; fi
  done
}

# Copies what git does not ignore, and the ignored files that a build has made. Without git, nothing is ignored.
hpckit_copy_code() {
  local runs path excluded=()
  runs=$(cd -P "$HPCKIT_RUN_DIR/.." && pwd)
  runs=${runs#"$PWD"/}
  for path in "$runs" "${hpckit_data_folders[@]-}" "${hpckit_inputs[@]-}" "${hpckit_outputs[@]-}"; do
    if [[ $path ]]; then excluded+=("--exclude=$path"); fi
  done
  if [[ ! -e .git ]] || ! git ls-files -z --cached --others --exclude-standard; then find . -mindepth 1 -maxdepth 1 -printf '%P\0'; fi |
    tar -cf - --ignore-failed-read --exclude-tag-all=pyvenv.cfg --exclude=.git --exclude=.env --exclude='slurm-[0-9]*.out' \
      --anchored "${excluded[@]}" --null -T - 2>/dev/null |
    tar -xmf - -C "$copy"
  while IFS= read -rd '' path; do
    case $path in
      .* | *__pycache__/ | *-info/ | "$runs"/*) ;;
      */) mkdir -p "$copy/$path" ;; # A program may write into an ignored folder without making it.
      *.so | *_version.py | *_pb2.py | *_pb2_grpc.py) cp -P --parents "$path" "$copy" ;;
    esac
  done < <(git ls-files -z --others --ignored --exclude-standard --directory 2>/dev/null)
}

# Copies the smallest files under $1, up to 256 MB together, and links the others.
hpckit_copy_data() {
  [[ -e $1 ]] || return 0
  hpckit_make_room "$1"
  if (($(find -L "./$1" | head -n 20001 | wc -l) > 20000)); then ln -s "$PWD/$1" "$copy/$1"; return; fi
  cp -RLs "$PWD/$1" "$copy/$1"
  local room=$((256 << 20)) size file
  # shellcheck disable=SC2030 # Only the loop needs these variables.
  find -L "./$1" -type f -printf '%s %p\0' | sort -zn |
    while IFS=' ' read -rd '' size file; do if (((room -= size) >= 0)); then printf '%s\0' "$file"; fi; done |
    xargs -0r cp -L --remove-destination --parents -t "$copy"
}

# Sets `paths` to what the arguments name. `*` and `?` match files, and all other characters stand for themselves.
hpckit_find_paths() {
  local pattern IFS=''
  paths=()
  for pattern; do
    if [[ $pattern == *[*?]* ]]; then
      pattern=${pattern//\\/\\\\}
      # shellcheck disable=SC2206 # The pattern is meant to match files.
      paths+=(${pattern//\[/[[]})
    elif [[ $pattern ]]; then
      paths+=("$pattern")
    fi
  done
}

hpckit_make_room() {
  hpckit_make_folder "$(dirname -- "$1")"
  rm -rf "${copy:?}/$1"
}

# A link to a folder becomes a folder of links, so that nothing is ever removed through a link.
hpckit_make_folder() {
  [[ $1 != . ]] || return 0
  hpckit_make_folder "$(dirname -- "$1")"
  if [[ -L $copy/$1 ]]; then
    rm "$copy/$1" && mkdir "$copy/$1"
    if [[ -d $1 ]]; then find "$PWD/$1/" -mindepth 1 -maxdepth 1 -exec ln -st "$copy/$1" {} +; fi
  fi
  mkdir -p "$copy/$1"
}
