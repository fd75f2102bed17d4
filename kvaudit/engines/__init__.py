"""One folder for each engine, with all that is particular to it. `catalog.py` lists them."""
