"""The machinery that rules share."""
