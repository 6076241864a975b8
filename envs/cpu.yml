# Small, for trying things and for data work. Use it with `conda: cpu`.
channels: [conda-forge]
dependencies:
  - python=3.12
  - numpy
  - pyyaml
  - tqdm
