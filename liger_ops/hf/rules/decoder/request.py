"""What a model with an lm_head tells its decoder about the outputs that it will read."""

from torch import Tensor

# The keyword that carries an `OutputRequest`, and the marker of a module whose `forward` takes it.
REQUEST_KEYWORD = "liger_request"
TAKES_REQUEST = "_liger_takes_request"


class OutputRequest:
    def __init__(
        self, computes_loss: bool, returns_logits: bool, masks_router_logits: bool
    ) -> None:
        self.computes_loss, self.returns_logits = computes_loss, returns_logits
        # Whether the model ignores the router logits of padded positions.
        self.masks_router_logits = masks_router_logits
        # The reason why the padding has to stay, if there is one.
        self.why_every_token = ""
        # True at the positions that the loss reads.
        self.has_target: Tensor | None = None
        # If the decoder removes the padding, it puts its mask of the real tokens here.
        self.real: Tensor | None = None
