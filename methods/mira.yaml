# The defaults of the official code. The scripts that made its releases are not public.
imagenet:
  epochs: 400
  backbone.zero_init_residual: true
  views: {area: [0.14, 1.0], local_area: [0.05, 0.14]}
  optimizer: {lr: 0.3, start_lr: 0.3, final_lr: 0, warmup_epochs: 10}

# The other recipes are ours. With a small batch, a warm-up from 0.3 would lower the rate.
folder:
  method.prototypes: {per_image: 0.1, least: 16, most: 1024}
  optimizer.start_lr: 0

cifar:
  method.prototypes: {per_image: 0.1, least: 16, most: 512}
  backbone.zero_init_residual: true
  views.area: [0.2, 1.0]

cpu:
  method: {prototypes: 100, teacher_momentum: 0.9, hidden_width: 256, embedding_width: 64}

tiny:
  method: {prototypes: 64, teacher_momentum: 0.7}
