"""The host side of each entry. These modules are never imported: `flatten` copies what a `custom_kernel` reaches.

The export fills in each constant that is `NotImplemented` here. The tests hold every launch to the library's own.
"""
