"""The Triton kernels and their device functions.

Upper-case parameters are compiled in. Triton unwraps their attributes, so one that is passed on is wrapped again.
"""
