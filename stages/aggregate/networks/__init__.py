"""The aggregators."""
