#!/bin/sh
# rsync's remote shell. It drops what the far side's startup files print, which rsync would take for its protocol.
"$@" | while IFS= read -r line; do
  case $line in *hpckit-begins) exec cat ;; esac
done
