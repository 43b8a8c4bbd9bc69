"""Rules for attention, padding and compiled layers, and the code that they run on every step."""
