"""The HTTP and gRPC server of `trtq serve`, which stands between its clients and Triton."""
