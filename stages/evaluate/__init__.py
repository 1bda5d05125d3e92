"""Predictions to scores, confidence, tables and charts."""
