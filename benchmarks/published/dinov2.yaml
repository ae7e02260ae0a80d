# What the scores in dinov2.csv were measured with. carp.yaml explains the keys.

settings:
  logistic:
    all: {costs: null, iterations: 1000}

notes:
  - where: {protocol: logistic}
    text: >-
      The paper describes a logistic regression. Its code has no reader for this dataset, so it is
      not certain that the same script made this figure.
