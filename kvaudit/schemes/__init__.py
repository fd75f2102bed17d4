"""What the engines' hashes share: the table of generations, hash chains and encodings."""
