"""Linear layers with low-rank adapters. The "narrow" is an adapter's `[T, r]` intermediate."""
