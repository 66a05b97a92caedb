"""The HTTP server of `trtq serve`, which stands in front of Triton."""
