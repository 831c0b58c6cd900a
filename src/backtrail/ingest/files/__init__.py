"""Imports files: `records` splits one, `formats` recognises each record, and `importer` stores it."""
