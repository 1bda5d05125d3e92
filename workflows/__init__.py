"""Recipes and batch scripts."""
