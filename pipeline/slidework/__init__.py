"""From slide files to feature stores: what is done, and doing the rest."""
