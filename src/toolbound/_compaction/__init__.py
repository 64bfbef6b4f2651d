"""Keeps a run's history within its endpoint's limits on tokens and bytes, and keeps it valid."""
