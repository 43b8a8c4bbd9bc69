"""Replaces a decoder's dense masks, and removes the padding from the tokens that its layers get.

At patch time, `match.py` has `edit.py` send the masks and the layers' arguments through a
`DecoderCall`. `probe.py` and `mask_probe.py` then find out what is safe, as a `Verdict`.

In each step, `runtime.py` weighs that verdict, the arguments and the caller's `OutputRequest`, and
`call.py` does what they permit. `monitor.py` probes again when the decoder's code has changed.
"""
