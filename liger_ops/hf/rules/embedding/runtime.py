"""The base class that a patched `nn.Embedding` gets."""

from torch import Tensor, nn

from liger_ops import functional

from ...engine import guards


def is_plain_lookup(module: nn.Embedding) -> bool:
    return module.max_norm is None and not module.sparse and not module.scale_grad_by_freq


class Lookup(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if is_plain_lookup(self) and guards.plain_floats(self.weight) and type(input) is Tensor:
            return functional.embedding(self.weight, input, self.padding_idx)
        return super().forward(input)
