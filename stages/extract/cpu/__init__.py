"""ResNet-50, rebuilt to run fast on a CPU."""
