data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: dino
  prototypes: 1024
  teacher_temperature: 0.07
  teacher_momentum: 0.9
optimizer:
  lr: 1.0
tuning:
  trials: 10
  pruned: 6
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
  - 1.0
  - 1024
  - 0.07
  - 0.9
