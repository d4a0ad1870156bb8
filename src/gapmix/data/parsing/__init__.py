"""Parse text cells: the number and date grammars, spelling variants, and the order of level names."""
