"""Shrinks a default config by rules on the names of its settings. No rule names a family."""

import dataclasses
import itertools
import re

from transformers import PreTrainedConfig

from ..families import VOCAB, WIDTH, WINDOW

HEADS, HEAD_DIM, EXPERTS = 4, 16, 4
DEPTH = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth|num_blocks"
LAYERS = 2


def _if_set(small):
    """None and 0 mean that a part is absent or derived, so they stay."""
    return lambda value: small if value else value


def _at_most(limit):
    return lambda value: min(value, limit) if isinstance(value, int) else value


def _or_else(limit):
    """For settings whose default of None some families cannot build."""
    return lambda value: limit if value is None else min(value, limit)


def _not_one(value):
    """A factor of 1 would hide that it was forgotten."""
    return 0.8 if isinstance(value, float) and value == 1 else value


# The first pattern that matches a whole name gives the new value, or a function of the old one.
RULES = {
    # Tokens and positions.
    r"pad_(token_id|index)": lambda value: value if value in (0, 1) else 0,
    r"(bos|eos|decoder_start)_token_id": lambda value: value and 2,
    r".*vocab(_size.*)?": _if_set(VOCAB),
    r"(original_)?max_(position_embeddings|seq_len|\w+_positions)|n_positions|n_ctx": _at_most(256),
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size": _if_set(WINDOW),
    r"local_attention(_window_len)?|index_topk": _if_set(WINDOW),
    r"(mamba_)?chunk_size": _if_set(WINDOW),
    # Nothing is random, and each term of the loss counts.
    r".*(dropout.*|drop|jitter.*|drop_path.*)": _if_set(0.0),
    r"is_decoder|causal|output_router_logits": True,
    r"(router_)?aux_loss_coef": 0.5,
    r".*soft_?cap(ping)?": _if_set(3.0),
    r".*_multiplier|logits?_scal(e|ing)": _not_one,
    r"query_pre_attn_scalar": 24,
    r"position_embedding_type": lambda kind: kind or "rope",
    r"use_mem_rope": True,
    # Patterns of layers, which have to fit into the few that are kept.
    r"first_k_dense_replace|num_dense_(layers|blocks)|num_kv_shared_layers": _at_most(1),
    r"\w+_layer_offset|max_window_layers|moe_layer_end_index": _at_most(1),
    r"\w+_layer_(period|interval)|\w+_every_n_layers|_?sliding_window_pattern": _at_most(2),
    r"layer_group_size": _at_most(2),
    r"n_\w+_layers|num_layers_per_stack|num_res_blocks": _at_most(1),
    r"\w+_cycles|loop_num_passes": _at_most(2),
    r"loop_layer_index_start|n_layers_per_\w+": 1,
    r"loop_layer_index_end": 2,
    r"attn_layer_indices": [1],
    r"attention_types": lambda runs: [[kinds, 1] for kinds, _ in runs],
    r"block_types": lambda kinds: list(dict.fromkeys(kinds)),
    # Experts.
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": _or_else(EXPERTS),
    r"n_shared_experts": _or_else(1),
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": _or_else(2),
    r"n_group|num_expert_group|topk_group|\w*n_?groups|o_groups": _at_most(1),
    # State spaces, whose heads span twice the width.
    r"mamba_(n|num)_heads|n_mamba_heads": HEADS,
    r"mamba_(d_head|head_?dim)": 2 * WIDTH // HEADS,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r"attention_head_dim": 2 * HEAD_DIM,
    r"\w*(state_size|d_state|_rank)": _at_most(16),
    # Attention.
    r"(indexer_)?head_dim": HEAD_DIM,
    r"num_key_value_heads|indexer_n_heads|index_num_heads": _or_else(HEADS // 2),
    r"indexer_kv_heads": 1,
    r"indexer_budget|index_pool_size": WINDOW,
    r"indexer_compress_ratio|index_compression": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": _if_set(HEAD_DIM // 2),
    r"\w*head_(dim|size)|d_head|dim_head|d_kv|kv_channels": _if_set(HEAD_DIM),
    r"\w*(key_value|kv|key)_(n_)?heads": _at_most(HEADS // 2),
    r"\w*heads(_per_layer)?|n_head|num_query_groups": _at_most(HEADS),
    # Widths.
    r"\w*(intermediate|ffn|feed_forward)_(hidden_)?(size|dim)\w*": _at_most(96),
    r"d_?ff|dim_ff|[dn]_inner": _at_most(96),
    r"\w*hidden_size\w*|d_model|n_embd|\w*emb(ed|edding)?(_proj)?_(dim|size)": _at_most(WIDTH),
    r"lru_width|input_size|\w+_channels|codebook_size": _at_most(WIDTH),
    r"prompt_mid_dim|adapter_\w+_(dim|size)": _at_most(WIDTH),
}


def _rule_for(name):
    return next((rule for pattern, rule in RULES.items() if re.fullmatch(pattern, name)), None)


def _lists_layers(name, value, depth):
    """Whether the value is a list of some layers' indices."""
    is_indices = isinstance(value, list) and all(type(i) is int and 0 <= i < depth for i in value)
    return is_indices and len(set(value)) == len(value) and bool(re.search("layer|idxs", name))


def _layers_to_keep(columns, depth):
    """The fewest layers that show every value of each column, which has a value for each layer."""
    rows = {}
    for layer in range(depth):
        rows.setdefault(frozenset((i, str(c[layer])) for i, c in enumerate(columns)), layer)
    everything = frozenset().union(*rows)
    for count in itertools.count(1):
        for chosen in itertools.combinations(rows, count):
            if frozenset().union(*chosen) == everything:
                return [rows[row] for row in chosen]


def _fewer_layers(settings, spare_layers):
    """The settings that change when only one layer of each kind is kept."""
    depths = {name: n for name, n in settings.items() if re.fullmatch(DEPTH, name) and n}
    typed = [v for name, v in settings.items() if re.fullmatch("layer.*_types?", name) and v]
    depth = len(typed[0]) if typed else max(depths.values(), default=0)
    if not depth:
        return {}
    indices = {name: v for name, v in settings.items() if _lists_layers(name, v, depth) and v}
    lists = {
        name: value
        for name, value in settings.items()
        if isinstance(value, list) and len(value) == depth and name not in indices
    }
    columns = [column for column in lists.values() if len(set(map(str, column))) <= 4]
    columns += [[layer in chosen for layer in range(depth)] for chosen in indices.values()]
    kept = _layers_to_keep(columns, depth)
    if len(kept) < LAYERS:
        kept = [0, depth - 1]
    # A layer that shares keys and values reads them from an earlier one of its kind.
    kept += kept[-1:] * (spare_layers + bool(settings.get("num_kv_shared_layers")))
    changes = {
        **dict.fromkeys(depths, len(kept)),
        **{name: [column[layer] for layer in kept] for name, column in lists.items()},
        **{name: [i for i, k in enumerate(kept) if k in old] for name, old in indices.items()},
    }
    if overrides := settings.get("per_layer_config"):
        changes["per_layer_config"] = {
            i: _shrunk(overrides[layer]) for i, layer in enumerate(kept) if layer in overrides
        }
    return changes


def _shrunk_value(name, value):
    rule = _rule_for(name)
    if rule is None or (isinstance(value, bool) and callable(rule)):
        return value
    if not callable(rule):
        return rule
    is_per_layer = isinstance(value, list) and all(isinstance(each, int) for each in value)
    return list(map(rule, value)) if is_per_layer else rule(value)


def _shrunk(settings):
    """The rules' values, and then those that have to agree with others."""
    small = {name: _shrunk_value(name, value) for name, value in settings.items()}
    heads = settings.get("num_attention_heads")
    if heads and settings.get("num_key_value_heads") == heads:  # They were not grouped.
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "head_dim" in small and settings["head_dim"] == settings.get("qk_rope_head_dim", 0):
        small["head_dim"] = small["qk_rope_head_dim"]
    if {"expand", "num_heads", "head_dim"} <= small.keys():
        small["head_dim"] = small["expand"] * WIDTH // small["num_heads"]
    small.pop("kv_source_layers", None)  # It is derived from the layers that remain.
    if small.get("languages"):
        small["default_language"] = small["languages"][0]
    # The defaults of some hybrids have only one of their two kinds of layer.
    if "layer_types" in small and len(set(small["layer_types"] or ())) < 2:
        for sign, kind in (("conv_L_cache", "conv"), ("mamba_d_state", "linear_attention")):
            if sign in small:
                small["layer_types"] = [kind, "full_attention"]
    return small


def shrink(config, spare_layers=0):
    """A new config of the same class, for a model of about 100,000 parameters."""
    stored = vars(config)
    names = (field.name for field in dataclasses.fields(config) if field.init)
    aliases = {name: config.attribute_map.get(name, name) for name in names}
    settings = {name: stored[alias] for name, alias in aliases.items() if alias in stored}
    if overrides := config.to_dict().get("per_layer_config"):
        settings["per_layer_config"] = {int(layer): each for layer, each in overrides.items()}
    parts = {
        name: shrink(value, spare_layers)
        for name, value in settings.items()
        if isinstance(value, PreTrainedConfig)
    }
    settings |= _fewer_layers({**stored, **settings}, spare_layers)
    return type(config)(**_shrunk(settings) | parts)
