"""Whole models: quantizing, loading, saving, sharding and evaluating them. transformers is imported on first use."""
