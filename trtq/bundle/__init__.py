"""The folder that a build writes: its layout, its manifest and reading it back."""
