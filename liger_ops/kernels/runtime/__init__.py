"""What every kernel family is built from: launching, tiling, addressing and shared sums."""
