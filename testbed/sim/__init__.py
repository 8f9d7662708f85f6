"""Simulated time: the clock, the engine that drives a scheduler, step costs and links."""
