"""The public functions. Each chooses steps, and hands them to the runner."""
