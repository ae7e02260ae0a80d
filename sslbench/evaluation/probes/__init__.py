"""What the benchmarks that train linear heads on images share."""
