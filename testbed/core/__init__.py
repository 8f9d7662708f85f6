"""Protocols, plans and errors that every other package shares."""
