data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: swav
  prototypes: 400
  temperature: 0.159
  epsilon: 0.0721
optimizer:
  lr: 2.0
tuning:
  trials: 10
  pruned: 2
  diverged: 0
  epochs: 3
  data: cifar10
  score: knn
  settings:
  - optimizer.lr
  - method.prototypes
  - method.temperature
  - method.epsilon
  at_edge: []
  best:
  - 2.0
  - 400
  - 0.159
  - 0.0721
