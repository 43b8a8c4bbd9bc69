"""liger-kernel's names."""
