"""The CUDA source: the parts of the library's headers that the GEMV needs, its `Config`, and then the kernel itself."""

SOURCE: str = NotImplemented
