data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: coke
  prototypes: 128
  temperature: 0.2
  label_weight: 0.5
optimizer:
  lr: 2.0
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
  - method.temperature
  - method.label_weight
  at_edge: []
  best:
  - 2.0
  - 128
  - 0.2
  - 0.5
