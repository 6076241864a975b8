# Diffusion models. Use it with `conda: imagegen`.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pytorch>=2.6
  - torchvision
  - numpy
  - pip:
      - accelerate
      - datasets
      - diffusers
      - einops
      - tensorboard
      - timm
      - transformers
