data: digits
method:
  name: deepcluster-v2
  prototypes: 32
  temperature: 0.159
recipe: tiny
optimizer:
  lr: 2.0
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
