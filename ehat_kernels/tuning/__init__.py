"""Checks and times the candidates for the tile table on a card. `ehat tune` runs it."""
