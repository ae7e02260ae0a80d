data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: carp
  prototypes: 512
  block_size: 64
  teacher_momentum: 0.9
optimizer:
  lr: 1.0
tuning:
  trials: 10
  pruned: 2
  diverged: 0
  epochs: 3
  data: cifar10
  score: knn
  settings:
  - optimizer.lr
  - method.prototypes
  - method.block_size
  - method.teacher_momentum
  at_edge: []
  best:
  - 1.0
  - 512
  - 64
  - 0.9
