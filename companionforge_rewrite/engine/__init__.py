"""Running rules: staged ones on a working copy, bare ones on the model itself."""
