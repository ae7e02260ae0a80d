data: digits
method:
  name: msn
  prototypes: 128
  temperature: 0.159
  teacher_momentum: 0.9
recipe: tiny-vit
optimizer:
  lr: 0.001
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
  - method.teacher_momentum
  at_edge: []
  best:
  - 0.001
  - 128
  - 0.159
  - 0.9
