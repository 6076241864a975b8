# hpckit submit exp.yaml --follow                                   on a CPU
# hpckit submit exp.yaml -p PARTITION --gpu 4 -s MODEL=OWNER/NAME   a rank for each GPU, in bf16
#
# The job's Python needs torch, deepspeed and transformers. `conda: llm` builds one that has them.
name: finetune
run: python3 finetune.py
launcher: deepspeed
models: ["${MODEL}"] # fetched before the job is queued, and pinned in hpckit.lock
cpus: 2
mem: 16G
time: 1h
requeue: 3

vars:
  MODEL: distilbert/distilgpt2 # any causal language model
  TEXT: "" # a text file, such as data/train.txt. Left empty, Python's own help texts
  STEPS: 100
  BATCH_SIZE: 4 # sequences for each rank
  CONTEXT: 128 # tokens in a sequence
  LR: 5e-5
  ZERO_STAGE: 2
  LOG_EVERY: 10
  CHECKPOINT_EVERY: 50
