"""A slide's bytes, from a disk or from object storage."""
