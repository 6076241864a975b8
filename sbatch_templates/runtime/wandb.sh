# shellcheck shell=bash
# The YAML file from which wandb takes `wandb.config`. Each function prints the entry for the name $1 and the value $2.

# The value has the type that it has in Python, unless it is one of the other arguments, which are strings.
hpckit_wandb_value() {
  local hpckit_text
  for hpckit_text in "${@:3}"; do
    if [[ $2 == "$hpckit_text" ]]; then hpckit_wandb_string "$1" "$2"; return; fi
  done
  if [[ $2 == None ]]; then
    echo "'$1': {value: null}"
  elif [[ $2 =~ ^(True|False|0|-?[1-9][0-9]*)$ ]]; then
    echo "'$1': {value: $2}"
  else
    hpckit_wandb_float "$1" "$2"
  fi
}

# A value that is no number, as `-s` may give, stays a string.
hpckit_wandb_float() {
  if [[ $2 =~ ^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$ ]]; then
    echo "'$1': {value: !!float $2}"
  else
    hpckit_wandb_string "$1" "$2"
  fi
}

hpckit_wandb_string() {
  local hpckit_text=${2//\\/\\\\}
  hpckit_text=${hpckit_text//\"/\\\"}
  printf "'%s': {value: \"%s\"}\n" "$1" "${hpckit_text//$'\n'/\\n}"
}
