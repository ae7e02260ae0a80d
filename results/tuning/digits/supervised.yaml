data: digits
method:
  name: supervised
recipe: tiny
optimizer:
  lr: 3.25
  weight_decay: 0.000821
tuning:
  trials: 10
  pruned: 4
  diverged: 0
  epochs: 30
  data: digits
  score: retrieval
  settings:
  - optimizer.lr
  - optimizer.weight_decay
  at_edge: []
  best:
  - 3.25
  - 0.000821
