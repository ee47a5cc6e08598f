"""Decoding one sequence with a static cache and a CUDA graph: the loop of `fp4kit generate` and `bench decode`."""
