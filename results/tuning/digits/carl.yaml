data: digits
method:
  name: carl
  prototypes: 32
  start_kl_weight: 2.0
recipe: tiny
optimizer:
  lr: 1.0
tuning:
  trials: 10
  pruned: 6
  diverged: 0
  epochs: 30
  data: digits
  score: retrieval
  settings:
  - optimizer.lr
  - method.prototypes
  - method.start_kl_weight
  at_edge: []
  best:
  - 1.0
  - 32
  - 2.0
