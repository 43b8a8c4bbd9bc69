"""The wording of errors. EXPECTTEST_ACCEPT=1 rewrites the snapshot."""

import pytest
from expecttest import assert_expected_inline

from tests.support.inputs import Maker
from tests.support.op_table import OP


def messages(*names):
    lines = []
    for op in map(OP.get, names):
        for bad in op.bad:
            with pytest.raises(bad.error) as caught:
                op.function(**bad.apply(op.sample(Maker("cpu"))))
            lines.append(str(caught.value))
    return "\n".join(lines)


def test_error_messages():
    assert_expected_inline(
        messages("rms_norm", "rope", "swiglu", "embedding", "cross_entropy"),
        """\
rms_norm: x must be float16, bfloat16, float32 or float64, got torch.int64
rms_norm: weight must have shape (64,) to match the last dimension of x, got (63,)
rms_norm: casting_mode must be one of 'llama', 'gemma', 'none', got 'qwen'
rope: q must be float16, bfloat16, float32 or float64, got torch.int64
rope: k must match q (2, 4, 5, 16) in B, S and D of [B, H, S, D], got (1, 2, 5, 16)
rope: sin must have shape (2, 5, 16) to match cos, got (2, 5, 14)
rope: unsqueeze_dim must be one of 1, 2, got 3
swiglu: gate must be float16, bfloat16, float32 or float64, got torch.int64
swiglu: up must have shape (2, 5, 64) to match gate, got (1, 5, 64)
embedding: weight must have shape [num_embeddings, dim], got (64,)
embedding: indices must be int32 or int64, got torch.float32
embedding: padding_idx must lie in [-11, 11), got 11
cross_entropy: target must have shape (2, 5) to match the leading dimensions of logits, got (2, 4)
cross_entropy: target must be int32 or int64, got torch.float32
cross_entropy: weight must have shape (40,) to match the last dimension of logits, got (39,)
cross_entropy: reduction must be one of 'none', 'sum', 'mean', got 'batchmean'
cross_entropy: label_smoothing must lie in [0, 1], got 1.5
cross_entropy: softcap must be positive and finite, or None, got 0.0
cross_entropy: logits must be float16, bfloat16, float32 or float64, got torch.int64""",
    )
