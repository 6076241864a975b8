run: python3 train.py --lr "$lr" --epochs "$epochs" --seed "$seed"
vars:
  lr: 0.05
  epochs: 60
  seed: 0
cpus: 1
time: 5m
