data: digits
method:
  name: pcl-v2
  prototypes: 16
  temperature: 0.317
  teacher_momentum: 0.97
recipe: tiny
optimizer:
  lr: 1.0
tuning:
  trials: 10
  pruned: 1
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
  - 1.0
  - 16
  - 0.317
  - 0.97
