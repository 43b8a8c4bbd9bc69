"""The layouts in which each op is tested under DTensor."""

_ROWS = ("batch", "sequence")
_HEADS = (*_ROWS, "heads")

LAYOUTS = {
    "rms_norm": _ROWS,
    "layer_norm": _ROWS,
    "poly_norm": _ROWS,
    "fused_add_rms_norm": _ROWS,
    "rope": _HEADS,
    "llama4_rope": _HEADS,
    "qwen2vl_mrope": _HEADS,
    "qk_norm_rope": _HEADS,
    "geglu": (*_ROWS, "columns"),
    "swiglu": (*_ROWS, "columns"),
    "embedding": (*_ROWS, "columns"),
    "tvd": ("batch", "columns"),
    "cross_entropy": _ROWS,
    "fused_linear_cross_entropy": (*_ROWS, "vocabulary"),
    "varlen_attention": ("heads",),
}
TESTED_UNDER_DTENSOR = frozenset(LAYOUTS)

_PER_TOKEN = (
    "x",
    "residual",
    "gate",
    "up",
    "indices",
    "logits",
    "target",
    "p",
    "q",
    "shift_labels",
)


def sharded_dims(op, arguments, layout):
    """The dimension that the layout shards, for each argument that is not replicated."""
    if layout == "replicated":
        return {}
    if op.rotary:
        heads = arguments.get("unsqueeze_dim", 2)
        dim = {"batch": 0, "heads": heads, "sequence": 3 - heads}[layout]
        dims = {"q": dim, "k": dim}
        for name in {"cos", "sin", "freqs_cis"} & arguments.keys() if layout != "heads" else ():
            table = arguments[name]
            at = table.dim() - (3 if layout == "batch" else 2)
            if at >= 0 and table.shape[at] == arguments["q"].shape[dim]:
                dims[name] = at
        return dims
    if layout == "heads":
        return {"q": 1, "k": 1, "v": 1, "sinks": 0}
    if layout == "vocabulary":
        return {"weight": 0, "bias": 0}
    if layout == "columns":
        return {"gate": 2, "up": 2, "weight": 1, "p": 1, "q": 1}
    return dict.fromkeys(_PER_TOKEN, _ROWS.index(layout))
