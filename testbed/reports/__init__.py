"""Results in the forms that people look at: HTML pages and Perfetto traces."""
