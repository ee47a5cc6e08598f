"""Kernel sources that only an entry has."""
