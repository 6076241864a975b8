# shellcheck shell=bash
# What `hpckit doctor --job` runs on a compute node. Each finding is a line of `probe KEY VALUE`.
echo "probe node $HOSTNAME"
if [[ -d $HPCKIT_RUN_PROJECT ]]; then echo "probe project visible"; fi
if command -v curl >/dev/null; then
  if curl --silent --head --max-time 8 --output /dev/null "$PROBE_URL"; then echo "probe internet yes"; fi
elif timeout 8 bash -c ": >\"/dev/tcp/\$PROBE_HOST/\$PROBE_PORT\"" 2>/dev/null; then
  echo "probe internet yes"
fi
echo "probe granted ${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-}}"
{ timeout 30 nvidia-smi --query-gpu=name,memory.total --format=csv,noheader 2>/dev/null || true; } |
  sed -n 's/^.*, .*MiB$/probe gpu &/p'
if python=$(command -v python || command -v python3); then
  echo "probe python $("$python" --version 2>&1) at $python"
  timeout 90 "$python" -c '
import torch
print("probe torch", torch.__version__, torch.cuda.device_count())' 2>/dev/null || true
fi
echo "probe finished yes"
