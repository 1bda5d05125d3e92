"""The one reader of label tables, and the folds of the cohort that it gives. `reader.py` shows the steps in order."""
