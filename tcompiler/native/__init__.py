"""Free-standing machine code: compiling, caching, loading and running it on threads.

Every native function has one calling convention, `void f(int64_t *frame)`. `frame[0]` receives the
return value, and `frame[1:]` holds the arguments, each an address or an integer. A function
allocates nothing and never touches Python.
"""
