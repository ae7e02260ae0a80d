"""Algorithms on tensors: neighbours, k-means, linear models, metrics and DeepDPM."""
