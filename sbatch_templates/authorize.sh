# shellcheck shell=bash
# Reads `check` or `add`, then a public key. Succeeds if that key may log in.
read -r action
read -r kind key comment
file=~/.ssh/authorized_keys
grep -qsF "$key" "$file" && exit
[[ $action == add ]] || exit 1
umask 077
mkdir -p ~/.ssh
if [[ -s $file && $(tail -c 1 "$file") ]]; then echo >>"$file"; fi
echo "$kind $key $comment" >>"$file" || exit
restorecon -F ~/.ssh "$file" 2>/dev/null || true
