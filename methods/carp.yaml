imagenet:
  backbone.zero_init_residual: true

folder:
  method.prototypes: {per_image: 2, least: 1024, most: 65536}
  method.block_size: 128

# No CIFAR recipe is published. This is solo-learn's for DINO, with CARP's head; it is untuned.
cifar:
  method: {prototypes: 4096, block_size: 128}
  backbone.zero_init_residual: true

cpu:
  method:
    prototypes: 1024
    block_size: 64
    teacher_momentum: 0.9
    hidden_width: 256
    embedding_width: 64

tiny:
  method: {prototypes: 256, block_size: 32, teacher_momentum: 0.7}
