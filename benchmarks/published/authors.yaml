# What the authors of CoKe, MIRA, OBoW and PCL report for their own ResNet-50 releases.

settings:
  linear:  # Each has a probe of its own, so this asks only for a full-length one.
    all: {epochs: 100, augment: true}

notes:
  - where: {protocol: linear}
    text: The authors' own linear probe, whose optimiser, rate and length may differ from ours.
