"""Reading input files: what evidence and stores both need. Imports `core` alone."""
