data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: supervised
optimizer:
  lr: 4.0
  weight_decay: 1.0e-06
tuning:
  trials: 10
  pruned: 6
  diverged: 0
  epochs: 3
  data: cifar10
  score: knn
  settings:
  - optimizer.lr
  - optimizer.weight_decay
  at_edge: []
  best:
  - 4.0
  - 1.0e-06
