"""The steps that make one slide's results."""
