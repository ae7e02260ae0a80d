# These recipes are ours: CARP's views and optimiser, with two views and a batch of 256.
imagenet:
  batch_size: 256
  backbone.zero_init_residual: true
  views.local_views: 0

folder:
  method.prototypes: {per_image: 0.05, least: 16, most: 1024}

cifar:
  method.prototypes: 100
  backbone.zero_init_residual: true

cpu:
  method: {prototypes: 30, hidden_width: 256, embedding_width: 64}

tiny:
  method.prototypes: 32
