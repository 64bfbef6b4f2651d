"""Tools: their definitions, the guard in front of them, and running them."""
