# shellcheck shell=bash
# Reads three lines of settings, then a build of hpckit as an archive, and installs it.
read -r HPCKIT_SETUP_BUILD
read -r HPCKIT_SETUP_PYTHON
read -r HPCKIT_SETUP_INDEX
root=~/.local/lib/hpckit
echo
if ! { mkdir -p "$root" && HPCKIT_SETUP_FILES=$(mktemp -d "$root/.new-XXXXXX") && tar -xzmf - -C "$HPCKIT_SETUP_FILES"; } 2>&1; then
  echo "hpckit-fail $root cannot be written. Check your home's quota"
  rm -rf "$HPCKIT_SETUP_FILES"
  exit 1
fi
trap 'rm -rf "$HPCKIT_SETUP_FILES"' EXIT
export HPCKIT_SETUP_BUILD HPCKIT_SETUP_PYTHON HPCKIT_SETUP_INDEX HPCKIT_SETUP_FILES
# Python and pip's mirror may be known only to a login shell. Every shell takes a command this way; tcsh takes no -lc.
# shellcheck disable=SC2016
echo 'exec bash "$HPCKIT_SETUP_FILES/hpckit/sbatch_templates/install.sh"' | "${SHELL:-sh}" -l 2>&1
