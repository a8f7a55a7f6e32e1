"""The DeepSeek-V4.1 text model in plain PyTorch, as its differences from `deepseek4`.

Like that, it keeps no cache, and it has the same letters for shapes. N is the number of Engram rows
that a token reads.
"""
