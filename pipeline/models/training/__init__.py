"""From a cohort and its bags to a run: experiments, folds, comparisons and screens."""
