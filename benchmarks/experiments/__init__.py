"""What the library does to training."""
