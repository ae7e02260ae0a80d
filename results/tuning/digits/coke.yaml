data: digits
method:
  name: coke
  prototypes: 32
  temperature: 0.2
  label_weight: 0.5
recipe: tiny
optimizer:
  lr: 0.5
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
  - method.label_weight
  at_edge: []
  best:
  - 0.5
  - 32
  - 0.2
  - 0.5
