"""What each op computes and promises."""
