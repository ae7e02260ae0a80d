data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: pcl-v2
  prototypes: 128
  temperature: 0.2
  teacher_momentum: 0.99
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
  - method.temperature
  - method.teacher_momentum
  at_edge: []
  best:
  - 1.0
  - 128
  - 0.2
  - 0.99
