"""The one loop, and the two agent classes in front of it."""
