"""Holds an answer against what the tools did and said, with no model."""
