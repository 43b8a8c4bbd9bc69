"""`python -m liger_ops bench`. The command and its JSON are public; these modules are not."""
