"""`backtrail import`: `records` splits a file up, and a module for each format reads the records."""
