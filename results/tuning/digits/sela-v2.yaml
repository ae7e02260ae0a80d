data: digits
method:
  name: sela-v2
  prototypes: 32
  temperature: 0.1
recipe: tiny
optimizer:
  lr: 1.0
tuning:
  trials: 10
  pruned: 5
  diverged: 0
  epochs: 30
  data: digits
  score: retrieval
  settings:
  - optimizer.lr
  - method.prototypes
  - method.temperature
  at_edge: []
  best:
  - 1.0
  - 32
  - 0.1
