"""LMCache. Its file names hold raw salts and tags, so no message may quote one."""
