"""What every stage uses: errors, tables, settings, child processes and users' code."""
