"""Runs `activation(gate) * up` as `swiglu` or `geglu`."""
