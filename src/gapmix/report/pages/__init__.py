"""The content of each kind of HTML report."""
