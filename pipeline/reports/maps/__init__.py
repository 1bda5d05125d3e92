"""Attention and evidence for each tile, as tables and heatmaps."""
