# Diffusion models. Use it with `conda: imagegen`.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip:
      # A matched pair from PyPI. Later releases there need a driver for CUDA 13.
      - torch==2.10.*
      - torchvision
      - accelerate
      - datasets
      - diffusers
      - einops
      - tensorboard
      - timm
      - transformers
