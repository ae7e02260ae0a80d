"""Neighbour search and clustering algorithms."""
