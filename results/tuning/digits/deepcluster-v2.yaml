data: digits
method:
  name: deepcluster-v2
  prototypes: 256
  temperature: 0.285
recipe: tiny
optimizer:
  lr: 0.555
tuning:
  trials: 10
  pruned: 3
  diverged: 0
  epochs: 30
  data: digits
  score: retrieval
  settings:
  - optimizer.lr
  - method.prototypes
  - method.temperature
  at_edge:
  - method.prototypes
  best:
  - 0.555
  - 256
  - 0.285
