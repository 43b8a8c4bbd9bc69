"""Runs `activation(gate) * up`, clamped gates and `relu(x) ** 2` as ops."""
