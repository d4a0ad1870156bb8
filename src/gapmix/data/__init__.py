"""Tabular data: adapters for table libraries, schema inference, and encoding to and from compact arrays."""
