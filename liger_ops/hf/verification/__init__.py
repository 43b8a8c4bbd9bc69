"""`verify`: one training step of the user's model, stock and patched, held against rounding."""
