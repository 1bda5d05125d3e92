"""Aggregators: networks from one bag of tile features to a slide's logits and attention."""
