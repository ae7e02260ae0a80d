data: digits
method:
  name: simclr
  temperature: 0.794
recipe: tiny
optimizer:
  lr: 4.0
tuning:
  trials: 10
  pruned: 6
  diverged: 0
  epochs: 30
  data: digits
  score: retrieval
  settings:
  - optimizer.lr
  - method.temperature
  at_edge: []
  best:
  - 4.0
  - 0.794
