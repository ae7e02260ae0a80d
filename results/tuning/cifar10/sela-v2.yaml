data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: sela-v2
  prototypes: 512
  temperature: 0.159
optimizer:
  lr: 2.0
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
  - method.temperature
  at_edge: []
