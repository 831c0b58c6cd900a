"""`backtrail import`: `records` splits a file, `formats` recognises each record, and `importer` stores it."""
