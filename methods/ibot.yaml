# These are laid over DINO's recipes. `vit` is the ViT-S/16 of the README of iBOT's code.
vit:
  epochs: 800
  batch_size: {per_image: 0.125, least: 2, most: 1024}
  method:
    prototypes: {per_image: 2, least: 1024, most: 8192}
    learned_gain: true
    teacher_temperature: 0.07
    temperature_warmup_epochs: 30
  views: {area: [0.25, 1.0], local_views: 10, local_area: [0.05, 0.25]}

# BatchNorm would mix class tokens with patches, in other shares for the teacher than the student.
tiny-vit:
  method: {head_batch_norm: false, patch_weight: 0.25, koleo_weight: 0.1}

adapt:
  method.head_batch_norm: false
