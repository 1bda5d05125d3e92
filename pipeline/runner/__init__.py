"""The one place that locks, verifies, commits and resumes results, and the engines that run the work."""
