"""What goes into a run: the scenario's schema, its files, and the requests that it describes."""
