data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: obow
  prototypes: 512
  inverse_temperature: 10.0
  teacher_momentum: 0.9
optimizer:
  lr: 1.0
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
  - method.inverse_temperature
  - method.teacher_momentum
  at_edge: []
  best:
  - 1.0
  - 512
  - 10.0
  - 0.9
