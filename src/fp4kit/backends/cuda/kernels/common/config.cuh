// The types that a kernel's generated `struct Config` may name.
//
// The host writes that struct from a dataclass (see jit/config.py), and puts it between this header and the kernel.
#pragma once
#include "epilogue/output.cuh"
#include "fp4/activations.cuh"
#include "fp4/tensor_lists.cuh"
#include "scheduler/group_list.cuh"
