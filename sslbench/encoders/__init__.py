"""Backbones, checkpoint reading, feature extraction and its cache."""
