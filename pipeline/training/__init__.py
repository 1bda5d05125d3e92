"""From feature stores to models and predictions."""
