"""Encodings, recipes, layouts and `FP4Tensor`: what the bytes mean, on any device."""
