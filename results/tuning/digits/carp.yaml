data: digits
method:
  name: carp
  prototypes: 256
  block_size: 32
  teacher_momentum: 0.7
recipe: tiny
optimizer:
  lr: 2.0
tuning:
  trials: 10
  pruned: 4
  diverged: 0
  epochs: 30
  data: digits
  score: retrieval
  settings:
  - optimizer.lr
  - method.prototypes
  - method.block_size
  - method.teacher_momentum
  at_edge: []
  best:
  - 2.0
  - 256
  - 32
  - 0.7
