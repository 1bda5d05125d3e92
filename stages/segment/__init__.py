"""Tissue outlines from a low-power overview."""
