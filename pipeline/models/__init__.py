"""Experiments, folds, runs, predictions and saved models, with their records."""
