"""The ops under DTensor, FSDP and tensor parallelism."""
