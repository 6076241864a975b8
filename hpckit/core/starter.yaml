# yaml-language-server: $schema=./.hpckit-schema.json
# To submit this experiment, run: hpckit submit exp.yaml
# Only `run` is required. The cluster's defaults apply to everything that you do not set.
name: NAME
run: COMMAND

# vars: {lr: 3e-4}              # Write "$lr" in `run`, and change the value with -s lr=1e-3.
# secrets: [HF_TOKEN]           # List only the names. The values come from the environment or from .env.
# inputs: [config.local.json]   # List the ignored files that the job reads. You do not need to list data/.
# outputs: [out]                # The job starts without these files and folders.

# partition: gpu                # Write `local` to run on this machine.
# gpus: 1                       # You can also name a type, as in a100:2.
# cpus: 8
# mem: 32G
# time: 4h

# modules: [cuda/12.4]
# conda: environment.yml        # hpckit builds this. You can also name an existing one, or use `venv: requirements.txt`.
# models: [google-t5/t5-small]  # hpckit downloads these before it queues the job.
