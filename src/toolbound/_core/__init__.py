"""The decisions of a run. Nothing here reads a clock, a socket or a file."""
