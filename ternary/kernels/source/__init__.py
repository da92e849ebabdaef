"""The kernels' Numba source. Imported only to compile; a launch with a warm cache never loads Numba.

Each kernel module has `build(isa, **parameters)`, which returns a function of (arguments, thread). That function
holds the outer loops. Its inner loops are `@inline` functions, written over the vector layer.
"""
