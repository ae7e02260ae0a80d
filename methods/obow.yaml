# `views.size` is the teacher's, and `views.area` that of the student's two crops.
imagenet:
  batch_size: 256
  views:
    area: [0.08, 0.6]
    local_views: 0
    interpolation: bilinear
    saturation: 0.4
    blur: [0.5, 0.5, 0.5]
    solarize: [0, 0, 0]
  optimizer:
    name: sgd
    lr: 0.03
    final_lr: 3.0e-5
    warmup_epochs: 10
    weight_decay: 1.0e-4
    decay_biases: true

# The other recipes are ours. Those for a GPU follow the authors' for a fifth of ImageNet.
folder:
  method: &few
    prototypes: {per_image: 0.25, least: 16, most: 8192}
    inverse_temperature: 10
    kappa: 5
  optimizer: &sgd
    name: sgd
    lr: 0.1
    final_lr: 0
    warmup_epochs: 0
    weight_decay: 5.0e-4
    decay_biases: true

# At 32 pixels the last map is 4x4, too small for a window inside a border.
cifar:
  method: {<<: *few, layers: [layer2, layer3], crop_size: 24}
  views: {area: [0.08, 0.6], saturation: 0.4, solarize: [0, 0, 0]}
  optimizer: *sgd

cpu:
  method:
    prototypes: {per_image: 0.25, least: 16, most: 512}
    layers: [last]
    border: 0
    window: 3
    inverse_temperature: 10
    kappa: 5
    distance_momentum: 0.9
    teacher_momentum: 0.9
    crop_size: 24
    patches: 0

tiny:
  method: {window: 2, crop_size: 16}

# A ViT's patches must tile every view.
vit:
  method.layers: [last]

cifar-vit:
  method: {layers: [last], patch_size: 12, patch_source_size: 36}

tiny-vit:
  method: {patch_size: 8, patch_source_size: 20}

adapt:
  method.crop_size: null
