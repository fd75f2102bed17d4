"""From the audit's columns to the little that a report can draw."""
