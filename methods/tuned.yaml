# `python -m study.recipes` writes this file from the searches in results/tuning.
carp:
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
simclr:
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
