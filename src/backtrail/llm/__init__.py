"""Reads and writes the formats of model providers: messages, requests, usage and streams."""
