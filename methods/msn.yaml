# The config that MSN's code ships for a ViT-S/16, on 16 GPUs.
vit:
  epochs: 800
  batch_size: {per_image: 0.125, least: 2, most: 1024}
  backbone.args: {drop_path_rate: 0.0, positions: bicubic}
  views:
    area: [0.3, 1.0]
    local_views: 10
    local_area: [0.05, 0.3]
    interpolation: bilinear
    saturation: 0.4
    blur: [0.5, 0.5, 0.5]
    solarize: [0, 0, 0]
  # The rate is 1e-3 at their batch of 1,024. The gradient is clipped as a whole, by the method.
  optimizer: {lr: 2.5e-4, start_lr: 2.0e-4, warmup_epochs: 15, clip_norm: null}

# The other recipes are ours.
cifar-vit:
  optimizer.clip_norm: null

tiny-vit:
  method: {prototypes: 64, teacher_momentum: 0.9, hidden_width: 256, embedding_width: 64}
  optimizer.clip_norm: null

adapt:
  method: {prototypes: 256, teacher_momentum: 0.9, hidden_width: 256, embedding_width: 64}
  optimizer.clip_norm: null
