"""Whole-slide images to predictions."""
