"""A slide's tiles: a grid over its tissue, and a mask of those that a user's regions keep."""
