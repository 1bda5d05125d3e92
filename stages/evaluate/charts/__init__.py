"""The charts that every task has."""
