data: digits
method:
  name: coke
  prototypes: 8
  temperature: 0.2
  label_weight: 0.5
recipe: tiny
optimizer:
  lr: 1.0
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
  - method.temperature
  - method.label_weight
  at_edge: []
