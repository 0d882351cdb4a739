"""Matrix products that lsaccel runs itself on Hopper, where that beats cuBLAS and a kernel after it."""
