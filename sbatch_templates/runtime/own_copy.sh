# shellcheck shell=bash disable=SC2154
# The copy of the clone in which a task of a committed grid works, and any job that needs what `build` has made.
# These functions run under `set -e`.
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
  export GIT_CEILING_DIRECTORIES=$HPCKIT_RUN_DIR # The copy is inside the clone.
  cd "$HPCKIT_RUN_DIR/work${hpckit_subfolder:+/$hpckit_subfolder}" || exit
}

# Copies the clone, which is the working folder, to $1. The functions that it calls find that folder in `copy`.
hpckit_copy_clone() {
  local copy=$1 path paths target
  shopt -s nullglob
  shopt -u extglob
  mkdir "$copy"
  hpckit_copy_code
  if [[ -e .git ]]; then hpckit_copy_repository .; fi
  while IFS= read -rd '' path; do
    target=$(realpath -m -- "$path")
    if [[ $PWD == "${target%/}"/* || -e $path/pyvenv.cfg ]]; then continue; fi # A folder above the clone would be a loop.
    if [[ $target/ != "$PWD"/* ]]; then # A place outside the clone is treated as data.
      rm "$copy/$path"
      hpckit_copy_data "$path"
    elif [[ $(readlink -- "$path") == /* ]]; then
      ln -sfnr "$copy${target#"$PWD"}" "$copy/$path"
    fi
  done < <(find "$copy" -type l -printf '%P\0' | sort -z)
  for path in "${hpckit_data_folders[@]-}" "${hpckit_made[@]-}"; do hpckit_copy_data "$path"; done
  if [[ ${hpckit_built-} ]]; then cp -Rs --no-preserve=mode --remove-destination "$hpckit_built/." "$copy"; fi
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

# Gives the copy of the folder $1 a repository of its own, which borrows the objects of the clone's.
hpckit_copy_repository() {
  local own=$copy/$1 path url
  mkdir -p "$own"
  if ! git clone -q --shared --no-checkout --template= --origin origin "$1" "$own/hpckit-git" 2>/dev/null; then
    mkdir -p "$own/.git" # Libraries that look for this folder must not find the clone's.
    return
  fi
  mv "$own/hpckit-git/.git" "$own"
  rmdir "$own/hpckit-git"
  url=$(git -C "$1" config remote.origin.url | sed -E '/^ssh:/!s#://[^?]*@#://#; s/\?.*//' || true) # without its login
  git -C "$own" remote remove origin
  if [[ $url ]]; then
    git -C "$own" config remote.origin.url "$url"
    git -C "$own" config remote.origin.pushurl /dev/null
  fi
  # The copy lacks some files, and has links for others. git must not take those for edits.
  git -C "$1" ls-files -z --stage | git -C "$own" update-index -z --index-info
  comm -z23 <(git -C "$1" ls-files -z | sort -zu) <(git -C "$1" ls-files -z --modified | sort -zu) |
    git -C "$own" update-index -z --assume-unchanged --stdin
  while IFS= read -rd '' path; do
    if [[ -e $1/$path/.git && -d $own/$path && ! -L $own/$path ]]; then hpckit_copy_repository "$1/${path%/}"; fi
  done < <(git -C "$1" ls-files -z --cached --others --exclude-standard)
}

# Copies the smallest files under $1, up to 256 MB together. The others are links to files that the task cannot write.
hpckit_copy_data() {
  local room=$((256 << 20)) total=0 size file small=() large=() entries
  [[ -e $1 ]] || return 0
  hpckit_make_room "$1"
  entries=$(find -L "./$1" -writable -printf w -o -printf r | head -c 20001 || true)
  if ((${#entries} > 20000)); then
    if [[ $entries == *w* ]]; then hpckit_refuse_data "$1" '20,000 files'; fi
    ln -s "$PWD/$1" "$copy/$1"
    return
  fi
  while IFS= read -rd ' ' size && IFS= read -rd '' file; do
    if (((room -= size) >= 0)); then
      small+=("$file")
    elif [[ -w $file ]]; then
      large+=("$file") total=$((total + size))
    fi
  done < <(find -L "./$1" -type f -printf '%s %p\0' | sort -zn)
  if ((total > 4 << 30)); then hpckit_refuse_data "$1" '4 GB'; fi
  cp -RLs --no-preserve=mode "$PWD/$1" "$copy/$1"
  if ((${#small[@]})); then hpckit_copy_files "$copy" "${small[@]}"; fi
  if ((${#large[@]})); then hpckit_share_files "${large[@]}"; fi
}

# Copies the other arguments, with their folders, into the folder $1.
hpckit_copy_files() { printf '%s\0' "${@:2}" | xargs -0 cp -L --remove-destination --parents -t "$1"; }

# Links these files to read-only copies, which all tasks share until an original changes.
hpckit_share_files() {
  local shared draft
  shared=$(printf '%s\0' "$@" | xargs -0 stat -Lc "$UID %s %y %n" | sha256sum)
  shared=${HPCKIT_RUN_DIR%/*}/hpckit-data-${shared::16}
  if ((UID == 0)); then hpckit_copy_files "$copy" "$@"; return; fi # No permission stops root.
  (
    flock 9 2>/dev/null || true # Without locks, several tasks may copy, and the first copy is kept.
    if [[ -d $shared ]] && (($(find "$shared" -type f -printf . | wc -c) != $#)); then rm -rf "$shared"; fi # after a purge
    if [[ -d $shared ]]; then exit; fi
    draft=$(mktemp -d "$shared.XXXXXX")
    trap 'rm -rf "$draft"' EXIT
    hpckit_copy_files "$draft" "$@"
    find "$draft" -type f -exec chmod a-w {} +
    mv -T "$draft" "$shared" 2>/dev/null || [[ -d $shared ]]
  ) 9>"$shared.lock"
  cp -Rs --no-preserve=mode --remove-destination "$shared/." "$copy"
}

hpckit_refuse_data() {
  echo "$1 has more than $2, which is too much to copy, and this job could overwrite the original." \
    "List it under inputs, and render again." >&2
  if ((UID != 0)); then # No permission stops root.
    # `chmod -R` would not follow the links inside the folder.
    echo "Or make it read-only with: find -L $(printf %q "$PWD/$1") -writable -exec chmod a-w {} +" >&2
  fi
  exit 1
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
  local target
  [[ $1 != . ]] || return 0
  hpckit_make_folder "$(dirname -- "$1")"
  if [[ -L $copy/$1 ]]; then
    target=$(realpath -m "$copy/$1")
    rm "$copy/$1" && mkdir "$copy/$1"
    if [[ -d $target ]]; then find "$target/" -mindepth 1 -maxdepth 1 -exec ln -rst "$copy/$1" {} +; fi
  fi
  mkdir -p "$copy/$1"
}
