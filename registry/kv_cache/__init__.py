"""The attention ops that keep a KV cache of their own: GroupQueryAttention and PagedAttention."""
