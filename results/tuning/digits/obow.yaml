data: digits
method:
  name: obow
  prototypes: 128
  inverse_temperature: 10.0
  teacher_momentum: 0.9
recipe: tiny
optimizer:
  lr: 0.5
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
  - method.inverse_temperature
  - method.teacher_momentum
  at_edge: []
  best:
  - 0.5
  - 128
  - 10.0
  - 0.9
