# hpckit submit exp.yaml --follow                 two ranks on CPUs, with a tiny model
# hpckit submit exp.yaml -p PARTITION --gpu 8     a rank for each GPU, in bf16
# hpckit submit exp.yaml -s ZERO_STAGE=3          DeepSpeed instead of DDP
#
# The job's Python needs torch, numpy and tensorboard, and deepspeed for ZeRO: name it with `venv` or `conda`.
name: gpt
run: python3 train.py
launcher: torchrun
procs: 2 # ranks on each node, while there are no GPUs
time: 30m
requeue: 3

# train.py says what each means. Change them here or with -s: they overrule the variables of your shell.
vars:
  RUN_ID: gpt
  ZERO_STAGE: 0
  MAX_WALLCLOCK_SECONDS: 600
  TRAIN_LOG_EVERY: 50
  DROPOUT: 0
  SEED: 0
  # Left empty, these follow the data and the device.
  DATA_PATH: ""
  TOKENIZER_PATH: ""
  VOCAB_SIZE: ""
  SIZE: ""
  STEPS: ""
  BATCH_SIZE: ""
  LR: ""
  VAL_LOSS_EVERY: ""
  VAL_TOKENS: ""
  CHECKPOINT_EVERY: ""
