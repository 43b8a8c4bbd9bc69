"""`python -m liger_ops demo`. The command is public; these modules are not."""
