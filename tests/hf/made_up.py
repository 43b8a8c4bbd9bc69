"""A model family that the library has never heard of. Its names are meaningless on purpose.

`Leveller` is an RMS norm, `Bend` is SiLU, `twirl` is a rotary function, `Mixer` is attention,
`Storey` is a layer, and `Oracle` is a language model with softcapped logits.
"""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from .families import VOCAB, WIDTH


def flip(x):
    front, back = x.chunk(2, -1)
    return torch.cat((-back, front), -1)


def twirl(a, b, even, odd):
    even, odd = even[:, None], odd[:, None]
    return a * even + flip(a) * odd, b * even + flip(b) * odd


class Leveller(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.tiny = nn.Parameter(torch.zeros(width)), 1e-4

    def forward(self, signal):
        wide = signal.float()
        level = (wide.square().mean(-1, keepdim=True) + self.tiny).sqrt()
        return (wide / level * (self.gain.float() + 1)).type_as(signal)


class Bend(nn.Module):
    def forward(self, x):
        return x / (1 + torch.exp(-x.clamp(min=-700)))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread, self.calm_a, self.calm_b = (
            nn.Linear(WIDTH, 3 * WIDTH),
            Leveller(16),
            Leveller(16),
        )

    def forward(self, x, even, odd):
        a, b, c = self.spread(x).unflatten(-1, (3, 4, 16)).unbind(2)
        a = self.calm_a(a).transpose(1, 2)
        b = self.calm_b(b).transpose(1, 2)
        a, b = twirl(a, b, even, odd)
        mixed = nn.functional.scaled_dot_product_attention(a, b, c.transpose(1, 2), is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


class Storey(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer, self.calm, self.bend = Mixer(), Leveller(WIDTH), Bend()
        self.out, self.back = nn.Linear(WIDTH, 256), nn.Linear(128, WIDTH)

    def forward(this, stream, even, odd):  # noqa: N805
        stream = this.mixer(stream, even, odd) + stream
        calm = this.calm(stream)
        left, right = this.out(calm).chunk(2, -1)
        return stream + this.back(left * this.bend(right))


class Config(PreTrainedConfig):
    model_type = "made_up"


class Oracle(PreTrainedModel):
    config_class = Config

    def __init__(self):
        super().__init__(Config())
        self.loss_type = "ForCausalLM"
        self.lexicon, self.storey = nn.Embedding(VOCAB, WIDTH), Storey()
        self.calm, self.mouth = Leveller(WIDTH), nn.Linear(WIDTH, VOCAB)

    def get_output_embeddings(self):
        return self.mouth

    def body(self, input_ids):
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        angles = positions[None, :, None] * torch.linspace(0.1, 1, 16, device=input_ids.device)
        return self.calm(self.storey(self.lexicon(input_ids), angles.cos(), angles.sin()))

    def forward(self, input_ids, labels=None):
        votes = self.mouth(self.body(input_ids))
        votes = 0.5 * votes
        votes = votes.tanh()
        votes = votes * 3
        regret = None
        if labels is not None:
            regret = self.loss_function(votes, labels, VOCAB)
        return CausalLMOutput(loss=regret, logits=votes)


class PenalisedOracle(Oracle):
    """Reads its logits a second time, so they have to be built."""

    def forward(self, input_ids, labels=None):
        votes = self.mouth(self.body(input_ids))
        regret = None
        if labels is not None:
            regret = self.loss_function(votes, labels, VOCAB)
            regret = regret + votes.logsumexp(-1).square().mean()
        return CausalLMOutput(loss=regret, logits=votes)
