"""Tests of liger_ops.patch. `families` builds tiny models, and `steps` trains and compares them."""
