"""Triton kernels. Importing this package attaches them to the ops."""
