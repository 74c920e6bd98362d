"""An HTTP server of MiniLM's embeddings, on LitServe."""
