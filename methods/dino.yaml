# The settings of the released ResNet-50, as third parties copied them from its argument file.
imagenet:
  epochs: 800
  batch_size: 4080
  views: {area: [0.14, 1.0], local_area: [0.05, 0.14]}
  optimizer: {lr: 0.3, warmup_epochs: 10}

# The ResNet-50 recipe in the README of DINO's code, which suits small batches.
imagenet-512:
  extends: imagenet
  epochs: 100
  batch_size: 512
  method: {prototypes: 65536, head_batch_norm: false, teacher_temperature: 0.04}
  views.local_views: 8
  optimizer: {name: sgd, lr: 0.03, final_lr: 1.0e-6, weight_decay: 1.0e-4, clip_norm: 3}

folder:
  method.prototypes: {per_image: 2, least: 1024, most: 65536}

cifar:
  method:
    prototypes: 4096
    teacher_momentum: 0.9995
    temperature_warmup_epochs: 0
    head_batch_norm: false

cpu:
  method:
    prototypes: 1024
    teacher_momentum: 0.9
    temperature_warmup_epochs: 0
    hidden_width: 256
    embedding_width: 64

tiny:
  method.prototypes: 256

vit:
  method: {head_batch_norm: false, teacher_temperature: 0.04}
  backbone.args.positions: dino

cifar-vit:
  method:
    prototypes: 1024
    learned_gain: true
    teacher_momentum: 0.996
    temperature_warmup_epochs: 10

# In so short a run, AdamW draws learned prototypes together, and a mean centre lets it collapse.
tiny-vit:
  method:
    centering: sinkhorn
    frozen_epochs: 1000
    teacher_temperature: 0.02
    teacher_momentum: 0.7
    head_batch_norm: true

adapt:
  method: {frozen_epochs: 0, centering: sinkhorn, teacher_temperature: 0.04}
