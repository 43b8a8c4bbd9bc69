"""One record for each public op, in one module for each family of ops.

`record.py` says what a record holds. `support.op_table` finds every record in this package, so
neither a new record nor a new family has to be listed anywhere.
"""
