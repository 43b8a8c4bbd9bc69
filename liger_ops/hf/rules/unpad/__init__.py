"""Has a model tell its decoder which outputs it reads, so that the padding can be removed.

`states.py` follows the decoder's result to the head, and `token_wise.py` probes the modules on the
way. `early.py` rewrites the loss's arguments so that they can be found before the decoder runs.
"""
