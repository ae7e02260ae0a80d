"""Dataset readers, image decoding and views."""
