"""What the benchmarks that train on images share."""
