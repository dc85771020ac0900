"""The target that runs a program as torch's multi-tensor operations, of which each is a launch.

On CUDA such an operation is one launch only if all its tensors are dense and share a dtype,
partners share their strides, and a 0-d operand has that dtype too. docs/accelerators.md says what
is traded to stay within that.
"""
