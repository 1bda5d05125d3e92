"""Tiles and overviews from an open slide."""
