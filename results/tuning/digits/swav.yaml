data: digits
method:
  name: swav
  prototypes: 64
  temperature: 0.317
  epsilon: 0.05
recipe: tiny
optimizer:
  lr: 4.0
tuning:
  trials: 10
  pruned: 2
  diverged: 0
  epochs: 30
  data: digits
  score: retrieval
  settings:
  - optimizer.lr
  - method.prototypes
  - method.temperature
  - method.epsilon
  at_edge: []
  best:
  - 4.0
  - 64
  - 0.317
  - 0.05
