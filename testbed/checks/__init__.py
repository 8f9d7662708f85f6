"""Invariants, the run-alone reference, and checks for outside code."""
