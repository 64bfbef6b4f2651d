"""Explaining a run after the fact: its checks, its timeline, and what may be shown of it."""
