"""Arrays in, arrays out: weight layouts, compiled kernels and the threads that run them."""
