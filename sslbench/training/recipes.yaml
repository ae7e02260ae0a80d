# What all methods share in each recipe. A method's own YAML file is laid over this one.
# A value of the form {per_image or images_seen, least, most} follows the size of the training set.
# {fills_batch_to: N} is what one batch of all processes lacks of N, up to a quarter of the images.

imagenet:
  epochs: 200
  batch_size: 4096

folder:
  extends: imagenet
  epochs: {images_seen: 2.0e+7, least: 100, most: 800}
  batch_size: {per_image: 0.125, least: 2, most: 256}
  runtime.probe_images: 2000

cifar:
  epochs: 1000
  batch_size: {per_image: 0.25, least: 2, most: 256}
  backbone: {arch: resnet18, small_stem: true}
  views:
    size: 32
    area: [0.08, 1.0]
    local_views: 0
    local_size: 16
    blur: [0, 0, 0]
    mean: [0.4914, 0.4822, 0.4465]
    std: [0.2470, 0.2435, 0.2616]
  optimizer:
    name: lars_clipped
    trust: 0.02
    lr: 0.3
    start_lr: 3.0e-5
    final_lr: 0
    warmup_epochs: 10

cpu:
  epochs: {images_seen: 4.0e+5, least: 1, most: 200}
  batch_size: {per_image: 0.25, least: 2, most: 128}
  backbone.arch: resnet-narrow
  views:
    size: 32
    area: [0.35, 1.0]
    grayscale: 0.3
    local_views: 0
    local_size: 16
    blur: [0, 0, 0]
    solarize: [0, 0, 0]
  # A high trust with a low rate moves the weights fast, and BatchNorm slowly.
  optimizer: {lr: 1.0, trust: 0.008, final_lr: 0, warmup_epochs: 0.5}
  runtime.probe_images: 2000

tiny:
  extends: cpu
  epochs: {images_seen: 3.6e+4, least: 1, most: 30}
  # A mirrored digit is another symbol, and grey images have no colour to change.
  views:
    size: 16
    local_size: 8
    area: [0.7, 1.0]
    rotation: 20
    flip: 0
    saturation: 0
    hue: 0
    grayscale: 0
  optimizer.trust: 0.01
  runtime.probe_images: 500
