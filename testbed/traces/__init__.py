"""Readers of request files: traces, and the tables and text that they are saved in."""
