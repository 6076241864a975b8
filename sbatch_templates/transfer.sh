#!/bin/bash
# The far end of rsync. Its folder and program come in base64, as no quoting suits every login shell.
cd "$(base64 -d <<<"$1")" || exit
program=$(base64 -d <<<"$2")
shift 2
echo hpckit-begins
exec "$program" "$@"
