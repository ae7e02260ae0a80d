data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: carl
  prototypes: 30
  start_kl_weight: 3.17
optimizer:
  lr: 1.0
tuning:
  trials: 10
  pruned: 3
  diverged: 0
  epochs: 3
  data: cifar10
  score: knn
  settings:
  - optimizer.lr
  - method.prototypes
  - method.start_kl_weight
  at_edge: []
  best:
  - 1.0
  - 30
  - 3.17
