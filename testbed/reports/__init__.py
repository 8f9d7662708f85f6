"""Results in the forms that people look at: HTML, Perfetto traces and benchmark tables."""
