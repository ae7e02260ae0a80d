data: digits
method:
  name: supervised
recipe: tiny
optimizer:
  lr: 2.0
  weight_decay: 1.0e-06
tuning:
  trials: 10
  pruned: 6
  diverged: 0
  epochs: 30
  data: digits
  score: retrieval
  settings:
  - optimizer.lr
  - optimizer.weight_decay
  at_edge: []
