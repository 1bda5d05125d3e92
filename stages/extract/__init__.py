"""Tiles to feature vectors."""
