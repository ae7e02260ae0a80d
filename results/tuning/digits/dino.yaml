data: digits
method:
  name: dino
  prototypes: 512
  teacher_temperature: 0.07
  teacher_momentum: 0.9
recipe: tiny
optimizer:
  lr: 2.0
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
  - method.teacher_temperature
  - method.teacher_momentum
  at_edge: []
