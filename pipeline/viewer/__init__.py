"""`view`: the output folder in a browser. Routes and pages, and no science."""
