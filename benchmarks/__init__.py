"""`python -m benchmarks` prints the table in docs/architecture.md."""
