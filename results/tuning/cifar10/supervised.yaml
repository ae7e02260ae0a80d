data: ./cifar10
recipe: cpu
epochs: 3
method:
  name: supervised
optimizer:
  lr: 4.62
  weight_decay: 0.000621
tuning:
  trials: 10
  pruned: 5
  diverged: 0
  epochs: 3
  data: cifar10
  score: knn
  settings:
  - optimizer.lr
  - optimizer.weight_decay
  at_edge: []
