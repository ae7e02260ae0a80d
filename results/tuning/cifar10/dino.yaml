data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: dino
  prototypes: 1024
  teacher_temperature: 0.07
  teacher_momentum: 0.97
optimizer:
  lr: 0.5
tuning:
  trials: 10
  pruned: 5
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
