"""From slides to feature sets: slide identity, tissue, tiles, extraction and import, with their records."""
