"""Other programs' traces and transcripts, turned into raw spans."""
