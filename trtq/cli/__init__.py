"""The commands, and how their results look on a terminal."""
