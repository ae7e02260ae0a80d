data: digits
method:
  name: obow
  prototypes: 256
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
