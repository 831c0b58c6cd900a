"""The files that `backtrail demo` copies."""
