data: digits
method:
  name: swav
  prototypes: 64
  temperature: 0.317
  epsilon: 0.0721
recipe: tiny
optimizer:
  lr: 2.0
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
  - method.epsilon
  at_edge: []
