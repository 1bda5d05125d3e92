"""Label tables, patients and splits."""
