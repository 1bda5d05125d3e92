"""Bags of features to predictions."""
