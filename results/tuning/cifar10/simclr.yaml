data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: simclr
  temperature: 0.2
optimizer:
  lr: 1.0
tuning:
  trials: 10
  pruned: 6
  diverged: 0
  epochs: 3
  data: cifar10
  score: knn
  settings:
  - optimizer.lr
  - method.temperature
  at_edge: []
  best:
  - 1.0
  - 0.2
