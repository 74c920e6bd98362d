"""Text generation around a decoder: `ep_cuda.generate`, and chats on top of it."""
