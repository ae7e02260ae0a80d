data: digits
method:
  name: pcl-v2
  prototypes: 32
  temperature: 0.317
  teacher_momentum: 0.97
recipe: tiny
optimizer:
  lr: 0.5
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
  - method.temperature
  - method.teacher_momentum
  at_edge: []
