"""What is shown of the runs of `explore` and `select`."""
