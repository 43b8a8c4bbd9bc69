"""The Triton kernels: their plans, their launches and the devices they serve."""
