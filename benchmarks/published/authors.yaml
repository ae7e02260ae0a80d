# What the authors report for their own releases, which are ResNet-50s unless a ViT is named.

settings:
  linear:  # Each has a probe of its own, so this asks only for a full-length one.
    all: {epochs: 100, augment: true}

notes:
  - where: {protocol: linear}
    text: The authors' own linear probe, whose optimiser, rate and length may differ from ours.
