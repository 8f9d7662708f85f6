"""The bugs that reports/sglang.md lists, each recognised by its cause."""

KNOWN = ()
