"""Telling kinds of tile apart by their features: patterns that nobody named, and selections learnt from examples."""
