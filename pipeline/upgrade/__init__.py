"""Every migration of stored data, applied once when a folder or a model is opened."""
