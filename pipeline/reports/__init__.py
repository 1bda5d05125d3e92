"""What people look at: the report, the contact sheet and the maps."""
