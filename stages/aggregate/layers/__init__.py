"""Layers that the aggregators share."""
