# The CARP paper's claims on CIFAR-10, at a small scale. Of 1,024 prototypes, 1,024 is one block.

train:
  method: carp
  data: ./cifar10
  recipe: cpu
  epochs: 5

cases:
  teacher:
    grid: {method.block_size: [16, 64, 256, 1024]}
  no-teacher:
    method.teacher_momentum: 0
    grid: {method.block_size: [16, 64, 256, 1024]}
  fixed-partition:      # Compare it with teacher-block_size=64, whose partition is redrawn.
    method.partition: fixed

grid:
  seed: [0, 1, 2]

evaluate:
  suite: [knn, kmeans, rank]
  weights: [random]
