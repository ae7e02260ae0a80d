# Five more methods on the budget of cifar10.yaml, with the recipe's own settings and one seed.

train:
  data: ./cifar10
  recipe: cpu
  epochs: 14
  seed: 3

grid:
  method: [pcl-v2, mira, coke, obow, supervised]

evaluate:
  suite: all
