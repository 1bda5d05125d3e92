"""TIFF in all its kinds, through tifffile."""
