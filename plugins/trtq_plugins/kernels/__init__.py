"""The kernels, in the Triton language. Only the compiler imports them.

A lower-case parameter is a pointer or a length that varies, and a pointer may be None. An
upper-case one is fixed at compile time. FP4 codes arrive as int32 words of eight. A line that ends
in `# bulk` loads weights, pages or state, and the compiler reports how wide its loads came out.
"""
