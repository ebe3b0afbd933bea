"""Generating text: decoders decide what to ask of the network, and a runner answers many at once.

A decoder (`causal`, `bidirectional`) is a Python generator for one sequence. It yields `queries`
and is sent drawn tokens, never logits. The `runner` packs all sequences' queries into one of its
`passes`, over one pooled `cache`, and on a GPU replays that pass from its `graphs`.
"""
