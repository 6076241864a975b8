# Reinforcement learning on Atari and MuJoCo. Use it with `conda: rl`.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch>=2.6
  - numpy
  - pip:
      - gymnasium[atari,mujoco]
      - opencv-python-headless
      - stable-baselines3
      - tensorboard
