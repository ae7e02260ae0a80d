"""The Benchmark interface, suites and runner."""
