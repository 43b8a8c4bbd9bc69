"""What every op's definition is built from. It knows no particular op."""
