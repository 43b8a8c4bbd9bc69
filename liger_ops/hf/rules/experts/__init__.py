"""Runs a module that holds a layer's experts as `moe_experts`."""
