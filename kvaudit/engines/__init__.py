"""One folder for each engine, with all that is particular to it. `catalog.py` lists them.

Code in an engine's own environment loads this file and each folder's `__init__.py`, so they import
only the standard library.
"""
