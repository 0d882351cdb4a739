"""Matrix products in FP8, and the kernels that write their factors. docs/fp8.md describes the arithmetic."""
