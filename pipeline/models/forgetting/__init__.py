"""Erasing slides and patients from an output folder: who is meant, what holds them, and removing that."""
