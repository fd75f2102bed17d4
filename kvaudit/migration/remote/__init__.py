"""In-place runs on a server. The journal is local, and a run has the phases of one in a folder."""
