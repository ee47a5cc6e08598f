"""The `fp4kit` command."""
