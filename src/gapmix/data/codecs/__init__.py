"""Column codecs, which hold a column's statistics and map its values to the model's scale and back."""
