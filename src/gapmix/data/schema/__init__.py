"""The schema of a table, and the matching of new tables to it."""
