"""Calibrated quantization, which keeps a model's outputs near the dense ones. docs/calibration.md has the method."""
