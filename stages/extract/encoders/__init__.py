"""The tile encoders and their weights."""
