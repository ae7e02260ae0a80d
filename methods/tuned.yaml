# `python -m study.recipes` writes this file from the searches in results/tuning.
carp:
  cpu-v2:
    extends: cpu
    optimizer.lr: 2.0
    tuning:
      trials: 10
      pruned: 5
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.block_size, method.teacher_momentum]
      at_edge: []
  tiny-v2:
    extends: tiny
    optimizer.lr: 2.0
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.block_size, method.teacher_momentum]
      at_edge: []
carl:
  cpu-v2:
    extends: cpu
    method.prototypes: 15
    method.start_kl_weight: 3.17
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.start_kl_weight]
      at_edge: []
  tiny-v2:
    extends: tiny
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.start_kl_weight]
      at_edge: []
swav:
  cpu-v2:
    extends: cpu
    method.prototypes: 200
    method.temperature: 0.159
    tuning:
      trials: 10
      pruned: 2
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.temperature, method.epsilon]
      at_edge: []
  tiny-v2:
    extends: tiny
    optimizer.lr: 2.0
    method.temperature: 0.317
    method.epsilon: 0.0721
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.temperature, method.epsilon]
      at_edge: []
deepcluster-v2:
  cpu-v2:
    extends: cpu
    method.prototypes: {per_image: 0.1, least: 2, most: 512}
    method.temperature: 0.159
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.temperature]
      at_edge: []
  tiny-v2:
    extends: tiny
    optimizer.lr: 2.0
    method.temperature: 0.159
    tuning:
      trials: 10
      pruned: 5
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.temperature]
      at_edge: []
sela-v2:
  cpu-v2:
    extends: cpu
    optimizer.lr: 2.0
    method.prototypes: {per_image: 0.1, least: 2, most: 512}
    method.temperature: 0.159
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.temperature]
      at_edge: []
  tiny-v2:
    extends: tiny
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.temperature]
      at_edge: []
pcl-v2:
  cpu-v2:
    extends: cpu
    optimizer.lr: 2.0
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.temperature, method.teacher_momentum]
      at_edge: []
  tiny-v2:
    extends: tiny
    optimizer.lr: 0.5
    method.temperature: 0.317
    method.teacher_momentum: 0.97
    tuning:
      trials: 10
      pruned: 2
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.temperature, method.teacher_momentum]
      at_edge: []
mira:
  cpu-v2:
    extends: cpu
    method.teacher_temperature: 0.142
    tuning:
      trials: 10
      pruned: 5
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.teacher_temperature, method.teacher_momentum]
      at_edge: []
  tiny-v2:
    extends: tiny
    method.prototypes: 128
    method.teacher_temperature: 0.142
    method.teacher_momentum: 0.9
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.teacher_temperature, method.teacher_momentum]
      at_edge: []
coke:
  cpu-v2:
    extends: cpu
    optimizer.lr: 2.0
    method.prototypes: {per_image: 0.06, least: 4, most: 128}
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.temperature, method.label_weight]
      at_edge: []
  tiny-v2:
    extends: tiny
    method.prototypes: {per_image: 0.03, least: 4, most: 8}
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.temperature, method.label_weight]
      at_edge: []
obow:
  cpu-v2:
    extends: cpu
    method.prototypes: {per_image: 0.25, least: 16, most: 256}
    method.inverse_temperature: 15.9
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.inverse_temperature, method.teacher_momentum]
      at_edge: []
  tiny-v2:
    extends: tiny
    optimizer.lr: 0.5
    tuning:
      trials: 10
      pruned: 3
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.inverse_temperature, method.teacher_momentum]
      at_edge: []
dino:
  cpu-v2:
    extends: cpu
    optimizer.lr: 0.5
    method.teacher_momentum: 0.97
    tuning:
      trials: 10
      pruned: 5
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.prototypes, method.teacher_temperature, method.teacher_momentum]
      at_edge: []
  tiny-v2:
    extends: tiny
    optimizer.lr: 2.0
    method.prototypes: 512
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.teacher_temperature, method.teacher_momentum]
      at_edge: []
simclr:
  cpu-v2:
    extends: cpu
    optimizer.lr: 2.0
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, method.temperature]
      at_edge: []
  tiny-v2:
    extends: tiny
    optimizer.lr: 2.0
    method.temperature: 0.794
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.temperature]
      at_edge: []
supervised:
  cpu-v2:
    extends: cpu
    optimizer.lr: 4.62
    optimizer.weight_decay: 0.000621
    tuning:
      trials: 10
      pruned: 5
      diverged: 0
      epochs: 3
      data: cifar10
      score: knn
      settings: [optimizer.lr, optimizer.weight_decay]
      at_edge: []
  tiny-v2:
    extends: tiny
    optimizer.lr: 2.0
    tuning:
      trials: 10
      pruned: 6
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, optimizer.weight_decay]
      at_edge: []
ibot:
  tiny-vit-v2:
    extends: tiny-vit
    method.prototypes: 512
    tuning:
      trials: 10
      pruned: 4
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.teacher_temperature, method.teacher_momentum]
      at_edge: []
msn:
  tiny-vit-v2:
    extends: tiny-vit
    method.prototypes: 128
    method.temperature: 0.159
    tuning:
      trials: 10
      pruned: 5
      diverged: 0
      epochs: 30
      data: digits
      score: retrieval
      settings: [optimizer.lr, method.prototypes, method.temperature, method.teacher_momentum]
      at_edge: []
