imagenet:
  batch_size: 256
  batch_norm_group: 1
  views:
    local_views: 0
    interpolation: bilinear
    saturation: 0.4
    blur: [0.5, 0.5, 0.5]
    solarize: [0, 0, 0]
  optimizer:
    name: sgd
    lr: 0.03
    final_lr: 0
    weight_decay: 1.0e-4
    decay_biases: true

# The other recipes are ours. They keep about ImageNet's 50 images in a cluster.
folder:
  method: &few
    prototypes: {per_image: 0.03, least: 2, most: 25000}
    queue_length: {per_image: 0.25, least: 2, most: 16384}
    teacher_momentum: 0.99

cifar:
  batch_norm_group: 1
  method: *few
  views: {area: [0.2, 1.0], saturation: 0.4, solarize: [0, 0, 0]}
  optimizer:
    name: sgd
    lr: 0.03
    warmup_epochs: 0
    weight_decay: 5.0e-4
    decay_biases: true

cpu:
  batch_norm_group: 1
  method:
    prototypes: {per_image: 0.03, least: 2, most: 128}
    queue_length: {per_image: 0.25, least: 2, most: 1024}
    # With a quicker teacher, the student learns only to move away from the queue's older keys.
    teacher_momentum: 0.99
    kmeans_iterations: 10
    kmeans_restarts: 1
    hidden_width: 256
    embedding_width: 64
