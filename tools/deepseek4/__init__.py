"""The DeepSeek-V4 forward pass in plain PyTorch: the definition that the engine is held to.

It keeps no cache: every position is a function of the token ids up to it, so an engine's prefill
and decode must both reproduce it.

Shapes: B batch, T tokens, C model width, S residual streams, H heads, D head width,
W window, R compressed rows, E experts, A anchors (positions drafted from), K slots in a draft.
"""
