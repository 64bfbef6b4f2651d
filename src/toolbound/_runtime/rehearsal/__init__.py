"""Gives stored turns to a changed agent, with no write made, and compares what it asks for.

`turns` reads a stored run, `trying` plays it once, `comparing` judges that, and `rehearsing` does so for many.
"""
