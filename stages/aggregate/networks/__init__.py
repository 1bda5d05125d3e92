"""Aggregators: networks from one bag of tile features to an embedding and attention."""
