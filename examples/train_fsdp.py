"""Trains a small patched Llama with FSDP2, on the bytes of this file.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py

Needs transformers. It takes one GPU for each process, or the CPU with `--device cpu`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import liger_ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=default)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=4, help="sequences for each process")
    parser.add_argument("--seq", type=int, default=128)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    on_gpu = args.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    mesh = init_device_mesh(args.device, (dist.get_world_size(),))

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)  # Every rank must start from the same weights.
    model = LlamaForCausalLM(config).train()
    liger_ops.patch(model)
    precision = MixedPrecisionPolicy(torch.bfloat16 if on_gpu else None, torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, args.seq, 1)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(args.steps):
        tokens = windows[torch.randint(len(windows), (args.batch,))].to(args.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step} loss {total.item() / mesh.size():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
