"""The release of trtq. The package's root only re-exports it, as it imports every layer."""

__version__ = "0.2.0"
