"""Flash attention, its masks, and rotary embeddings (RoPE)."""
