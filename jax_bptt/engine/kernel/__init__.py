"""A traced loop as native code. It knows no cell and no derivative.

`translate` turns a step's equations into `nodes`, which make up a `loop`. `schedule` sorts
those into `operations`, and `emit` writes them as LLVM IR, which `ffi` compiles and hands
to XLA. Only `call` and what it imports need llvmlite.
"""
