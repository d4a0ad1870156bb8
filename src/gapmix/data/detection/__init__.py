"""Schema inference: detect each column's type, role and value parser. Files and frames follow the same criteria."""
