"""The regions that users draw in QuPath, ImageScope or ASAP, read as polygons in level-0 pixels."""
