# Three values of one setting for each method, the recipe's among them; cifar10.yaml takes the best.
# The data is a file of training images. sslbench holds out a fifth of it, and scores that.

train:
  data: ./cifar10/train_0.npz
  recipe: cpu
  epochs: 8

cases:
  carp: {method: carp, grid: {method.teacher_momentum: [0.7, 0.9, 0.98]}}
  carl: {method: carl, grid: {method.prototypes: [30, 100, 300]}}
  swav: {method: swav, grid: {method.temperature: [0.1, 0.2, 0.4]}}
  deepcluster-v2: {method: deepcluster-v2, grid: {method.temperature: [0.1, 0.2, 0.4]}}
  sela-v2: {method: sela-v2, grid: {method.temperature: [0.1, 0.2, 0.4]}}
  dino: {method: dino, grid: {method.teacher_temperature: [0.02, 0.04, 0.07]}}
  simclr: {method: simclr, grid: {method.temperature: [0.1, 0.2, 0.4]}}

evaluate:
  suite: knn
  set: {knn.ks: 20}
