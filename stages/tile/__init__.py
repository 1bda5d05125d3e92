"""A grid of tiles over the tissue."""
