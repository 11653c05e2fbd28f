"""What every CPU kernel is built on: compilation, SIMD types, workspaces and threads."""
