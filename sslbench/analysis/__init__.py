"""What ``cluster`` does with features."""
