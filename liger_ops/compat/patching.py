"""liger-kernel's ways to patch a Hugging Face model, as calls of `patch`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ..hf import PatchReport, patch

_LOSS = {"cross_entropy": False, "fused_linear_cross_entropy": True}
_HEAD = {"rope": True, **_LOSS}
_LLAMA = {**_HEAD, "rms_norm": True, "swiglu": True, "model": None}
_GEMMA = {**_HEAD, "rms_norm": True, "geglu": True, "model": None}
_GEMMA_VISION = {**_HEAD, "layer_norm": True, **_GEMMA}
# Families, and the arguments of their functions in order, with their defaults.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "exaone4 falcon_h1 hunyuan_v1_dense hunyuan_v1_moe llama ministral mistral mixtral": _LLAMA,
    "olmo2 olmo3 phi3 qwen2 qwen2_5_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_vl_moe": _LLAMA,
    "smollm3": _LLAMA,
    "deepseek_v2 deepseek_v3 glm4 glm4v glm4v_moe qwen3_next": {**_LLAMA, "rope": False},
    "deepseek_v4": {**_LLAMA, "rope": False, "swiglu": False},
    "gpt_oss qwen3_vl": {**_LLAMA, "swiglu": False},
    "granite": {**_LLAMA, "cross_entropy": True, "fused_linear_cross_entropy": False},
    "llama4": {**_LLAMA, "layer_norm": True},
    "mllama muse_glimmer": {**_HEAD, "layer_norm": True, **_LLAMA},
    "qwen2_vl": {**_HEAD, "rms_norm": True, "layer_norm": True, **_LLAMA},
    "gemma gemma2 gemma3_text": _GEMMA,
    "gemma3 paligemma": _GEMMA_VISION,
    "gemma4": {**_GEMMA_VISION, "rope": False, "layer_norm": False},
    "gemma4_text": {**_GEMMA, "rope": False},
    "pixtral": {"rope": True, "rms_norm": True, "swiglu": True, "model": None},
    "internvl smolvlm": {**_LOSS, "rms_norm": True, "layer_norm": True, "model": None},
    "llava": {**_LOSS, "model": None},
    "nemotron": {"relu_squared": True, **_LOSS, "model": None},
}
_FAMILIES = {name: arguments for names, arguments in _ARGUMENTS.items() for name in names.split()}
# In liger-kernel these take `**kwargs` too, for the kinds of their text model.
_TAKE_ANY_KIND = ("internvl", "smolvlm", "llava", "nemotron")

# The options of `patch`, and the keywords that each one serves.
_SERVES = {
    "norms": ("rms_norm", "layer_norm"),
    "gated": ("swiglu", "geglu", "relu_squared"),
    "rotary": ("rope",),
}
_KINDS = (*(kind for kinds in _SERVES.values() for kind in kinds), *_LOSS)


def _patch_options(
    caller: str, defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    options = {}
    for option, kinds in _SERVES.items():
        # A kernel that the caller has switched off must not run, even if its sibling is lost too.
        if chosen := [given[kind] for kind in kinds if kind in given]:
            options[option] = all(chosen)
        elif usual := [defaults[kind] for kind in kinds if kind in defaults]:
            options[option] = any(usual)
    if "gated" in options:  # liger-kernel's switch for the MLPs is that of its experts too.
        options["experts"] = options["gated"]
    plain, fused = (bool({**_LOSS, **defaults, **given}[kind]) for kind in _LOSS)
    if plain and fused:
        raise ValueError(
            f"{caller}: cross_entropy and fused_linear_cross_entropy are both on; "
            "pass False for one of them"
        )
    return {**options, "loss_head": plain or fused, "keep_logits": plain}


def _apply_function(family: str) -> Callable[..., PatchReport]:
    name, defaults = f"apply_liger_kernel_to_{family}", _FAMILIES[family]
    parameter = inspect.Parameter
    parameters = [
        parameter(key, parameter.POSITIONAL_OR_KEYWORD, default=value)
        for key, value in defaults.items()
    ]
    if family in _TAKE_ANY_KIND:
        others = (kind for kind in _KINDS if kind not in defaults)
        parameters += [parameter(kind, parameter.KEYWORD_ONLY, default=True) for kind in others]
    signature = inspect.Signature(parameters)

    def apply(*args: Any, **kwargs: Any) -> PatchReport:
        """Calls `liger_ops.patch` on `model` for the kinds that are on, and returns its report."""
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        model = given.pop("model", None)
        if model is None:
            # A model that was passed first has landed in a switch.
            switches = {key: on for key, on in given.items() if isinstance(on, bool)}
            keywords = "".join(f"{key}={on}, " for key, on in switches.items())
            raise TypeError(
                f"{name}: liger_ops patches one model, not transformers' classes. Load the model "
                f"first, and then call {name}({keywords}model=model)"
            )
        return patch(model, **_patch_options(name, defaults, given))

    apply.__name__ = apply.__qualname__ = name
    apply.__module__ = __name__.rpartition(".")[0]  # Pickle looks for it where it is exported.
    vars(apply)["__signature__"] = signature
    return apply


APPLY_FUNCTIONS = {apply.__name__: apply for apply in map(_apply_function, sorted(_FAMILIES))}


def _load_and_patch(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM

    given = {kind: kwargs.pop(kind) for kind in _KINDS if kind in kwargs}
    loaded = getattr(AutoModelForCausalLM, method)(*args, **kwargs)
    # With `output_loading_info`, the model comes first in a tuple.
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    family = model.config.model_type
    if family not in _FAMILIES:
        family = family.removesuffix("_model").removesuffix("_text")
    defaults = _FAMILIES.get(family, {})
    if defaults and family not in _TAKE_ANY_KIND:
        # One set of keywords may serve several families: `geglu` says nothing about a Llama.
        given = {kind: on for kind, on in given.items() if kind in defaults}
    patch(model, **_patch_options(f"AutoLigerKernelForCausalLM.{method}", defaults, given))
    return loaded


class AutoLigerKernelForCausalLM:
    """Loads a model as `transformers.AutoModelForCausalLM` does, and patches it.

    The keywords of the `apply_liger_kernel_to_*` functions choose the kinds. All others go to
    transformers.
    """

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any
    ) -> Any:
        args = (pretrained_model_name_or_path, *model_args)
        return _load_and_patch("from_pretrained", args, kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _load_and_patch("from_config", (config,), kwargs)
