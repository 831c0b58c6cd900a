"""Made-up values of the same shape in place of personal ones."""
