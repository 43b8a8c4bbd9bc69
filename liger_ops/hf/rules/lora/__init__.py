"""Runs peft's LoRA layers as `lora_linear`, together where they share an input."""
