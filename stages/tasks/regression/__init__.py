"""Predicting a measurement."""
