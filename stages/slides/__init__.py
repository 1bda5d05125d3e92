"""Slide files as pixels and geometry."""
