"""Talking to the model. Nothing outside this package imports the SDK."""
