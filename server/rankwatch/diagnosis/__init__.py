"""A snapshot and a time in, a verdict out. Nothing here reads a clock, a file or a socket."""
