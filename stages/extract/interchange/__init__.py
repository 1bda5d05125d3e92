"""Feature files of CLAM, TRIDENT, STAMP and Slideflow."""
