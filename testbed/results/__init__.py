"""What comes out of a run: records, digests, summaries and run folders."""
