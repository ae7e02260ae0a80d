# The paper's 800 epochs, after the one that only labels the images.
imagenet:
  epochs: 801
  batch_size: 1024
  views: {area: [0.08, 1.0], local_area: [0.05, 0.6], interpolation: bilinear}
  optimizer: {lr: 1.6, scale_lr: false, final_lr: 0, warmup_epochs: 10}

# The other recipes are ours.
folder:
  method.prototypes: {per_image: 0.01, least: 8, most: 3000}
  optimizer: {lr: 0.4, scale_lr: true}

cifar:
  method.prototypes: {per_image: 0.01, least: 8, most: 256}

cpu:
  epochs: {images_seen: 4.0e+5, least: 2, most: 200}
  method:
    prototypes: {per_image: 0.03, least: 4, most: 64}
    # So short a run needs softer predictions, and firmer labels.
    temperature: 0.2
    label_weight: 0.5
    hidden_width: 256
    embedding_width: 64

tiny:
  epochs: {images_seen: 3.6e+4, least: 2, most: 30}
  method.prototypes: {per_image: 0.03, least: 4, most: 16}
