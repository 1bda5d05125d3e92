"""What steps are made from: slides, plans, feature sets, cohorts, models and runs, checked as they are opened."""
