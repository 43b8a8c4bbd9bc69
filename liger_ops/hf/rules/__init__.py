"""One package for each kind of part that `patch` replaces. Each has at least these two files:

- `match.py` runs at patch time. Its `add_to(plan)` recognises the part, and plans the edits.
- `runtime.py` runs in every step, and Dynamo traces it. It checks that the call is like those that
  were probed, and then calls an op, or else the stock code.

"Stock" means as it would be without the patch. A "form" is what a probe found a part to compute:
`match.py` makes it, and `runtime.py` reads it.
"""
