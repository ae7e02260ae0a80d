data: digits
method:
  name: mira
  prototypes: 256
  teacher_temperature: 0.142
  teacher_momentum: 0.9
recipe: tiny
optimizer:
  lr: 1.0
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
  - method.teacher_temperature
  - method.teacher_momentum
  at_edge: []
  best:
  - 1.0
  - 256
  - 0.142
  - 0.9
