"""`compile=True`: compiles each layer for any number of tokens. Like layers share graphs."""
