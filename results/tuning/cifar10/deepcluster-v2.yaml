data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: deepcluster-v2
  prototypes: 1024
  temperature: 0.1
optimizer:
  lr: 1.0
tuning:
  trials: 10
  pruned: 3
  diverged: 0
  epochs: 3
  data: cifar10
  score: knn
  settings:
  - optimizer.lr
  - method.prototypes
  - method.temperature
  at_edge: []
  best:
  - 1.0
  - 1024
  - 0.1
