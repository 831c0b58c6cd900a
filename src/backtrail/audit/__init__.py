"""Defines the audit log: its entries, its hash chains and the calls that they record."""
