"""The machinery that rules share. Nothing here knows any particular rule."""
