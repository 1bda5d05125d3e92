"""What can be predicted. Each task answers the four parts of `common/task`; no other code tells them apart."""
