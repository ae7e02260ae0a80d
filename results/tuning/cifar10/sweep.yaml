cases:
  carp:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: carp
      prototypes: 1024
      block_size: 64
      teacher_momentum: 0.9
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
      - method.block_size
      - method.teacher_momentum
      at_edge: []
  carl:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: carl
      prototypes: 15
      start_kl_weight: 3.17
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
      - method.start_kl_weight
      at_edge: []
  swav:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: swav
      prototypes: 200
      temperature: 0.159
      epsilon: 0.05
    optimizer:
      lr: 1.0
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
  deepcluster-v2:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: deepcluster-v2
      prototypes: 512
      temperature: 0.159
    optimizer:
      lr: 1.0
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
  sela-v2:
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
  pcl-v2:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: pcl-v2
      prototypes: 128
      temperature: 0.2
      teacher_momentum: 0.99
    optimizer:
      lr: 2.0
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
  mira:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: mira
      prototypes: 100
      teacher_temperature: 0.142
      teacher_momentum: 0.9
    optimizer:
      lr: 1.0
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
      - method.teacher_temperature
      - method.teacher_momentum
      at_edge: []
  coke:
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
      pruned: 3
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
  obow:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: obow
      prototypes: 256
      inverse_temperature: 15.9
      teacher_momentum: 0.9
    optimizer:
      lr: 1.0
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
      - method.inverse_temperature
      - method.teacher_momentum
      at_edge: []
  dino:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: dino
      prototypes: 1024
      teacher_temperature: 0.07
      teacher_momentum: 0.97
    optimizer:
      lr: 0.5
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
      - method.teacher_temperature
      - method.teacher_momentum
      at_edge: []
  simclr:
    data: ./cifar10
    recipe: cpu
    epochs: 3
    method:
      name: simclr
      temperature: 0.2
    optimizer:
      lr: 2.0
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings:
      - optimizer.lr
      - method.temperature
      at_edge: []
  supervised:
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
grid:
  seed:
  - 0
  - 1
  - 2
