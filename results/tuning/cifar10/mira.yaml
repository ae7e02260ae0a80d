data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: mira
  prototypes: 100
  teacher_temperature: 0.142
  teacher_momentum: 0.7
optimizer:
  lr: 4.0
tuning:
  trials: 10
  pruned: 4
  diverged: 0
  epochs: 3
  data: cifar10
  score: knn
  settings:
  - optimizer.lr
  - method.prototypes
  - method.teacher_temperature
  - method.teacher_momentum
  at_edge: []
  best:
  - 4.0
  - 100
  - 0.142
  - 0.7
