"""Folds: drawn here, or read from a column or from another tool's files."""
