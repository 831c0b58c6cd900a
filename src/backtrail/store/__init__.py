"""Where masked runs, sealed values and audit entries are kept. All SQL lives here."""
