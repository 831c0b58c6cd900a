"""Connects the SDK to provider clients, frameworks and OpenTelemetry."""
