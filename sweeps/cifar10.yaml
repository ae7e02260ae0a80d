# Every method with the same backbone, views, optimiser and number of images.
# Each case has the value that scored highest in cifar10-tuning.yaml.

train:
  data: ./cifar10
  recipe: cpu
  epochs: 14

cases:
  carp: {method: carp, method.teacher_momentum: 0.7}
  carl: {method: carl, method.prototypes: 30}
  swav: {method: swav, method.temperature: 0.1}
  deepcluster-v2: {method: deepcluster-v2, method.temperature: 0.2}
  sela-v2: {method: sela-v2, method.temperature: 0.1}
  dino: {method: dino, method.teacher_temperature: 0.07}
  simclr: {method: simclr, method.temperature: 0.1}

grid:
  seed: [0, 1, 2]

evaluate:
  suite: all
  weights: [pixels, random]
