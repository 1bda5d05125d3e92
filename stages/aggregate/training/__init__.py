"""Fitting one fold's model."""
