"""A regular package, or else the `kernels` that transformers installs would hide it."""
