"""Feature files of CLAM, TRIDENT and STAMP."""
