# shellcheck shell=bash disable=SC2154
# A debug session: tmux and an sshd of the user's own, both inside the job, until they are left or lie idle.

hpckit_open_session() {
  hpckit_note_start
  # Sockets and the host key stay on the node, where only this user can enter.
  hpckit_private=$(mktemp -d /tmp/hpckit-XXXXXXXX) || exit
  trap hpckit_close_session EXIT
  trap 'hpckit_note signal TERM; exit 143' TERM HUP
  export GIT_CEILING_DIRECTORIES=${HPCKIT_RUN_DIR%/runs/*} # The copy of a laptop's project is not in that repository.
  cd "$hpckit_folder" || exit
}

# shellcheck disable=SC2317,SC2329 # A trap calls it.
hpckit_close_session() {
  hpckit_note exit "$?"
  kill "$hpckit_tmux_pid" "$hpckit_sshd_pid" "$hpckit_holder" 2>/dev/null || true
  rm -rf "$hpckit_private" ${hpckit_secrets_file:+"$hpckit_secrets_file"}
}

hpckit_run_session() {
  set +aeuvxo pipefail # A trace would put secrets into the log.
  IFS=$' \t\n' # `setup` may have changed it.
  # Lightning and JAX take these for a sign that srun has started every rank.
  export SLURM_JOB_NAME=interactive SHELL=${SHELL:-/bin/bash}
  unset "${!SLURM_STEP_@}" SLURM_STEPID
  if [[ $hpckit_has_container ]]; then hpckit_choose_container_shell; else hpckit_choose_shell; fi
  hpckit_start_terminal
  hpckit_start_sshd
  hpckit_note ready "${SLURMD_NODENAME:-$HOSTNAME}" "$hpckit_private" "${hpckit_tmux_pid:+with-}tmux" \
    "${hpckit_port:-0}" "$hpckit_listen" "$(cut -d' ' -f1,2 "$hpckit_private/host-key.pub" 2>/dev/null)"
  hpckit_used=$SECONDS hpckit_connected=$SECONDS hpckit_checked=0
  while [[ ! -e $hpckit_private/left ]] && kill -0 "${hpckit_tmux_pid:-$$}" 2>/dev/null; do
    sleep 0.5
    if ((hpckit_idle_limit && SECONDS - hpckit_checked >= hpckit_idle_interval)); then hpckit_exit_if_idle; fi
  done
  exit 0
}

# Each window is the user's own shell. Its startup files may activate another env, so the job's variables are set again.
hpckit_choose_shell() {
  echo "hpckit_kept=\$(typeset -p ${hpckit_kept_variables[*]} 2>/dev/null) hpckit_folder=\$PWD" >"$hpckit_private/.zshrc"
  cat >>"$hpckit_private/.zshrc" <<'END'
if [[ $ZSH_VERSION ]]; then
  unset ZDOTDIR
  [[ -f ~/.zshenv ]] && source ~/.zshenv
  [[ -f ${ZDOTDIR:-$HOME}/.zshrc ]] && source "${ZDOTDIR:-$HOME}/.zshrc"
elif [[ -f ~/.bashrc ]]; then
  source ~/.bashrc
fi
eval "$hpckit_kept"
cd "$hpckit_folder"
unset hpckit_kept hpckit_folder
END
  case $SHELL in
    */bash) hpckit_shell="$SHELL --rcfile $hpckit_private/.zshrc" ;;
    */zsh) hpckit_shell="env ZDOTDIR=$hpckit_private $SHELL" ;;
    *) hpckit_shell=$SHELL ;;
  esac
}

# Writes `enter`, which `hpckit debug` runs on the node. HPCKIT_RUN_SESSION marks the processes that the user starts.
hpckit_start_terminal() {
  hpckit_leave="{ echo \$(date +%s) left shell >>$(printf %q "$hpckit_events"); : >$hpckit_private/left; exit 0; } 2>/dev/null"
  if hpckit_tmux_program=$(type -P tmux); then
    hpckit_tmux=("$hpckit_tmux_program" -u -S "$hpckit_private/tmux")
    HPCKIT_RUN_SESSION=$hpckit_private "${hpckit_tmux[@]}" new-session -d -s "$hpckit_session_name" "exec $hpckit_shell" \; \
      set -g default-command "exec $hpckit_shell" \; set -g destroy-unattached off \; set -g status-right " job $SLURM_JOB_ID on #h " </dev/null
    hpckit_tmux_pid=$("${hpckit_tmux[@]}" display-message -p '#{pid}')
  fi
  if [[ $hpckit_tmux_pid ]]; then
    "${hpckit_tmux[@]}" set -s exit-empty on \; set -wg remain-on-exit off
    cat >"$hpckit_private/enter" <<END
unset TMUX
infocmp &>/dev/null || export TERM=xterm-256color
tmux=($(printf '%q ' "${hpckit_tmux[@]}"))
"\${tmux[@]}" attach-session
"\${tmux[@]}" has-session 2>/dev/null || $hpckit_leave
END
    return
  fi
  # The variables, which may be secrets, are read from this process instead of a file.
  sleep 999d &
  hpckit_holder=$!
  cat >"$hpckit_private/enter" <<END
while IFS= read -rd '' entry; do variables+=("\$entry"); done </proc/$hpckit_holder/environ
export "\${variables[@]}" TERM="\$TERM" HPCKIT_RUN_SESSION=$hpckit_private 2>/dev/null
cd /proc/$hpckit_holder/cwd && cd -P .
echo \$\$ >$hpckit_private/shell
ln -sf "\$(tty)" $hpckit_private/terminal
trap exit HUP # A dropped connection is no reason to end the job.
$hpckit_shell
if [[ -t 0 ]]; then $hpckit_leave; fi
END
}

# The sshd runs inside the job, so that `ssh` and editors get the job's GPUs and variables. Where the node takes no SSH,
# this sshd takes none from outside either, and `relay` carries connections to it through srun.
hpckit_start_sshd() {
  hpckit_listen=127.0.0.1
  if [[ $hpckit_ssh_route == jump ]]; then
    hpckit_listen=0.0.0.0
  elif [[ $hpckit_ssh_route != srun && $SLURM_CLUSTER_NAME ]] && grep -qsE '^ *[0-9]+: [0-9A-F]+:0016 [0:]+ 0A' /proc/net/tcp{,6}; then
    hpckit_listen=0.0.0.0
  fi
  ln -s "$HPCKIT_RUN_DIR/hpckit-keys" "$hpckit_private/keys"
  hpckit_sshd=$(PATH=/usr/sbin:/usr/local/sbin:$PATH type -P sshd) && ssh-keygen -q -t ed25519 -N '' -f "$hpckit_private/host-key"
  for _ in {1..5}; do
    [[ -f $hpckit_private/host-key && ! -s $hpckit_private/sshd.pid ]] || break
    hpckit_port=$((20000 + RANDOM % 12000))
    # The config holds the job's variables, so it is never a file.
    env -u LD_LIBRARY_PATH "$hpckit_sshd" -D -e -f /dev/stdin < <(hpckit_sshd_config) &
    hpckit_sshd_pid=$!
    while kill -0 "$hpckit_sshd_pid" 2>/dev/null && [[ ! -s $hpckit_private/sshd.pid ]]; do sleep 0.05; done
  done
  [[ -s $hpckit_private/sshd.pid ]] || hpckit_port='' hpckit_sshd_pid=''
  cat >"$hpckit_private/relay" <<END
exec 3<>/dev/tcp/127.0.0.1/$hpckit_port || exit
cat <&0 >&3 &
cat <&3 &
wait -n
kill \$(jobs -p) 2>/dev/null
exit 0
END
}

hpckit_sshd_config() {
  local entry has_escapes count=0
  printf '%s\n' "${hpckit_sshd_settings[@]}"
  echo "HostKey $hpckit_private/host-key"
  echo "PidFile $hpckit_private/sshd.pid"
  echo "AuthorizedKeysFile $hpckit_private/keys"
  echo "ListenAddress $hpckit_listen:$hpckit_port"
  [[ $(ssh -V 2>&1) =~ OpenSSH_(8\.[7-9]|9|[1-9][0-9]) ]] && has_escapes=1
  printf 'SetEnv HPCKIT_RUN_SESSION=%s' "$hpckit_private"
  while IFS= read -rd '' entry; do
    [[ $entry =~ ^(_|PWD|OLDPWD|SHLVL|TERM|SSH_[A-Z_]*|BASH_FUNC[^=]*)= || $entry == *[$'\n\r']* ]] && continue
    [[ $has_escapes || $entry != *[\\\"]* ]] || continue
    entry=${entry//\\/\\\\}
    printf ' "%s"' "${entry//\"/\\\"}"
    ((++count < 900)) || break # sshd takes no more.
  done < <(env -0)
  echo
}

# An open connection earns four times as long, and no more: an editor may have been left open for the night.
hpckit_exit_if_idle() {
  local keys idle
  hpckit_checked=$SECONDS
  keys=$(hpckit_last_keys)
  if [[ $keys != "$hpckit_keys_before" ]] || hpckit_is_busy; then
    hpckit_used=$SECONDS hpckit_connected=$SECONDS hpckit_keys_before=$keys
  elif [[ $hpckit_sshd_pid ]] && grep -qs "^PPid:\s$hpckit_sshd_pid$" /proc/[0-9]*/status; then
    hpckit_connected=$SECONDS
  fi
  if ((SECONDS - hpckit_connected >= hpckit_idle_limit)); then
    idle=$hpckit_idle_limit
  elif ((SECONDS - hpckit_used >= hpckit_idle_limit * 4)); then
    idle=$((hpckit_idle_limit * 4))
  else
    return
  fi
  echo "hpckit: the session was idle for $idle seconds, so it ends."
  hpckit_note idle "$idle"
  exit 0
}

# Prints when a key was last read in the session's own terminal, and in any other, such as an editor's or ssh's.
hpckit_last_keys() {
  local file
  if [[ $hpckit_tmux_pid ]]; then
    "${hpckit_tmux[@]}" list-sessions -F '#{session_activity}'
  else
    stat -Lc %X "$hpckit_private/terminal" 2>/dev/null
  fi
  hpckit_user_processes | while read -r file; do
    [[ $(readlink "${file%/*}/fd/0") == /dev/pts/* ]] && stat -Lc %X "${file%/*}/fd/0" 2>/dev/null
  done | sort -n | tail -n 1
}

# Succeeds if anything runs but a shell at its prompt and the helpers that shells and editors leave running.
hpckit_is_busy() {
  local file name state
  while read -r file; do
    { IFS=')' read -r name state <"${file%/*}/stat"; } 2>/dev/null || continue
    case ${name#*(} in
      tmux* | ssh-agent | gpg-agent | gitstatusd* | dbus-*) ;;
      bash | zsh | fish | tcsh | csh | ksh | sh) [[ $state == ' R'* ]] && return ;;
      sleep) grep -qsxz 180 "${file%/*}/cmdline" || return 0 ;; # VS Code keeps its connection open with `sleep 180`.
      *) grep -qaE '/\.(vscode|cursor|windsurf|vscodium)-server' "${file%/*}/cmdline" || return 0 ;;
    esac
  done < <(hpckit_user_processes)
  return 1
}

# Prints the status or environ file of each process that the user has started.
hpckit_user_processes() {
  grep -lsxzF "HPCKIT_RUN_SESSION=$hpckit_private" /proc/[0-9]*/environ
  hpckit_descendants "${hpckit_tmux_pid:-$(cat "$hpckit_private/shell" 2>/dev/null)}" # A program may clear its environment.
}

hpckit_descendants() {
  local file
  grep -ls "^PPid:\s$1$" /proc/[0-9]*/status | while read -r file; do echo "$file"; hpckit_descendants "${file//[!0-9]/}"; done
}
