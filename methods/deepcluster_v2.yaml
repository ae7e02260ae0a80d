include: swav_family.yaml

folder:
  method.prototypes: {per_image: 0.05, least: 2, most: 2048}

cifar:
  method.prototypes: {per_image: 0.1, least: 2, most: 3000}
  optimizer: {start_lr: 0, final_lr: 0.0006, warmup_epochs: 11}

cpu:
  method.prototypes: {per_image: 0.05, least: 2, most: 256}

tiny:
  method.prototypes: {per_image: 0.05, least: 2, most: 32}
