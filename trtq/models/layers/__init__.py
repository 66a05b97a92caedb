"""The layers that families share. Making one declares its tensors; calling it records its maths."""
