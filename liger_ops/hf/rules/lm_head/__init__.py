"""Runs the output projection and its cross entropy as one op, without building the logits.

`logits_path.py` finds the way from the one to the other in a model's source. `linear_maps.py` knows
the modules that can be the projection, and `token_loss.py` the functions that can be the loss.
"""
