"""`testbed fuzz`: scenarios from seeds, run under every check and shrunk when they fail."""
