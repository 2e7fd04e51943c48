"""What the benchmarks share: data, training, timing and results."""
