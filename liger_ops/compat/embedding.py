"""liger-kernel's embedding."""

from torch import Tensor, nn

from .. import functional as ops


class LigerEmbeddingFunction:
    @staticmethod
    def apply(embeddings: Tensor, indices: Tensor) -> Tensor:
        return ops.embedding(embeddings, indices)


class LigerEmbedding(nn.Module):
    """Unlike in `torch.nn.Embedding`, `padding_idx` gives zeros whatever its row holds."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        super().__init__()
        table = nn.Embedding(num_embeddings, embedding_dim, padding_idx)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight, self.padding_idx = table.weight, table.padding_idx

    def forward(self, indices: Tensor) -> Tensor:
        rows = ops.embedding(self.weight, indices, self.padding_idx)
        if self.padding_idx is None:
            return rows
        return rows.masked_fill((indices == self.padding_idx).unsqueeze(-1), 0)
