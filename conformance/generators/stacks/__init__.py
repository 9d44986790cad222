"""Stacks of sharding constructs and transforms around a small function, against the same stack without the constructs.

Every level of a stack is a function `f(x, w)` of some rows `x` and a square matrix `w`. It gives rows like `x`, with
the same type, and each row of the result depends on that row of `x` alone. So any layer can wrap any other, and a
construct, which at most splits the rows across devices, changes no value.
"""
