"""A saved model applied to new bags."""
