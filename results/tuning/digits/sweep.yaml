cases:
  carp:
    data: digits
    method:
      name: carp
      prototypes: 256
      block_size: 32
      teacher_momentum: 0.7
    recipe: tiny
    optimizer:
      lr: 2.0
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.block_size
      - method.teacher_momentum
      at_edge: []
  carl:
    data: digits
    method:
      name: carl
      prototypes: 32
      start_kl_weight: 2.0
    recipe: tiny
    optimizer:
      lr: 1.0
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.start_kl_weight
      at_edge: []
  swav:
    data: digits
    method:
      name: swav
      prototypes: 64
      temperature: 0.317
      epsilon: 0.0721
    recipe: tiny
    optimizer:
      lr: 2.0
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.temperature
      - method.epsilon
      at_edge: []
  deepcluster-v2:
    data: digits
    method:
      name: deepcluster-v2
      prototypes: 32
      temperature: 0.159
    recipe: tiny
    optimizer:
      lr: 2.0
    tuning:
      trials: 10
      pruned: 5
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.temperature
      at_edge: []
  sela-v2:
    data: digits
    method:
      name: sela-v2
      prototypes: 32
      temperature: 0.1
    recipe: tiny
    optimizer:
      lr: 1.0
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.temperature
      at_edge: []
  pcl-v2:
    data: digits
    method:
      name: pcl-v2
      prototypes: 32
      temperature: 0.317
      teacher_momentum: 0.97
    recipe: tiny
    optimizer:
      lr: 0.5
    tuning:
      trials: 10
      pruned: 2
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.temperature
      - method.teacher_momentum
      at_edge: []
  mira:
    data: digits
    method:
      name: mira
      prototypes: 128
      teacher_temperature: 0.142
      teacher_momentum: 0.9
    recipe: tiny
    optimizer:
      lr: 1.0
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.teacher_temperature
      - method.teacher_momentum
      at_edge: []
  coke:
    data: digits
    method:
      name: coke
      prototypes: 8
      temperature: 0.2
      label_weight: 0.5
    recipe: tiny
    optimizer:
      lr: 1.0
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.temperature
      - method.label_weight
      at_edge: []
  obow:
    data: digits
    method:
      name: obow
      prototypes: 256
      inverse_temperature: 10.0
      teacher_momentum: 0.9
    recipe: tiny
    optimizer:
      lr: 0.5
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.inverse_temperature
      - method.teacher_momentum
      at_edge: []
  dino:
    data: digits
    method:
      name: dino
      prototypes: 512
      teacher_temperature: 0.07
      teacher_momentum: 0.9
    recipe: tiny
    optimizer:
      lr: 2.0
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.teacher_temperature
      - method.teacher_momentum
      at_edge: []
  ibot:
    data: digits
    method:
      name: ibot
      prototypes: 512
      teacher_temperature: 0.02
      teacher_momentum: 0.7
    recipe: tiny-vit
    optimizer:
      lr: 0.002
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.teacher_temperature
      - method.teacher_momentum
      at_edge: []
  msn:
    data: digits
    method:
      name: msn
      prototypes: 128
      temperature: 0.159
      teacher_momentum: 0.9
    recipe: tiny-vit
    optimizer:
      lr: 0.002
    tuning:
      trials: 10
      pruned: 5
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.prototypes
      - method.temperature
      - method.teacher_momentum
      at_edge: []
  simclr:
    data: digits
    method:
      name: simclr
      temperature: 0.794
    recipe: tiny
    optimizer:
      lr: 2.0
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - method.temperature
      at_edge: []
  supervised:
    data: digits
    method:
      name: supervised
    recipe: tiny
    optimizer:
      lr: 2.0
      weight_decay: 1.0e-06
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings:
      - optimizer.lr
      - optimizer.weight_decay
      at_edge: []
grid:
  seed:
  - 0
  - 1
  - 2
