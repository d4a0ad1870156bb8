"""The implementations of the plots that `gapmix.plot` and the HTML reports use."""
