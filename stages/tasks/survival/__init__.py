"""Predicting the risk of an event from follow-up that may be censored."""
