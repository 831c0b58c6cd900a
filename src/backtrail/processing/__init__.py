"""Turns raw spans into stored records: parses, masks, prices and seals them."""
