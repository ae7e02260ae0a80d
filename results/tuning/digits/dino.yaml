data: digits
method:
  name: dino
  prototypes: 1024
  teacher_temperature: 0.07
  teacher_momentum: 0.97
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
  - method.teacher_temperature
  - method.teacher_momentum
  at_edge: []
  best:
  - 2.0
  - 1024
  - 0.07
  - 0.97
