# What SwAV, DeepCluster-v2, SeLa-v2 and multi-crop SimCLR share.
imagenet:
  views:
    area: [0.14, 1.0]
    local_area: [0.05, 0.14]
    interpolation: bilinear
    brightness: 0.8
    contrast: 0.8
    saturation: 0.8
    hue: 0.2
    blur: [0.5, 0.5, 0.5]
    solarize: [0, 0, 0]
    std: [0.228, 0.224, 0.225]
  optimizer: {name: larc, lr: 4.8, scale_lr: false, start_lr: 0.3, warmup_epochs: 10}

folder:
  optimizer: {lr: 0.6, scale_lr: true, final_lr: 0.0006, warmup_epochs: 0}

cifar:
  views:
    brightness: 0.8
    contrast: 0.8
    saturation: 0.8
    hue: 0.2
    blur: [0.5, 0.5, 0.5]
    solarize: [0, 0, 0]
  optimizer.lr: 0.6

cpu:
  method: {hidden_width: 256, embedding_width: 64}
