# Training and fine-tuning language models. Use it with `conda: llm`. The gpt and finetune trainers run in it.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch>=2.6
  - numpy
  - pip:
      - accelerate
      - datasets
      - deepspeed
      - peft
      - sentencepiece
      - tensorboard
      - transformers
