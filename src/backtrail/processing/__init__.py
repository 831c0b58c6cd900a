"""The only door to a store: price, trace sources, mask, cut, hash, seal."""
