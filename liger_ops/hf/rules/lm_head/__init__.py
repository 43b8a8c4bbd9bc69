"""Runs the output projection and its cross entropy as one op, without building the logits.

`logits_path.py` finds the way from the one to the other in a model's source, and `conditions.py`
says when it is taken. In each step a `LazyLogits` goes that way. `linear_maps.py` and
`larger_heads.py` know the modules that can be the head, and `token_loss.py` and `torch_loss.py`
the functions that can be the loss.
"""
