data: digits
method:
  name: ibot
  prototypes: 128
  teacher_temperature: 0.0136
  teacher_momentum: 0.7
recipe: tiny-vit
optimizer:
  lr: 0.002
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
  - 0.002
  - 128
  - 0.0136
  - 0.7
