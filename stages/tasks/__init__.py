"""What can be predicted. Each task answers the `task.py` of every stage, and nothing else knows one from another."""
