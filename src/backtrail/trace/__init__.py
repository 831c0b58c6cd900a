"""Records of a run, and the pure functions that derive its tree, summary and tally."""
