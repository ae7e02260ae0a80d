"""From a file to its tensors, and from those to an architecture."""
