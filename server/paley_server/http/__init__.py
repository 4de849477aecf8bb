"""The HTTP server: its socket, its outer layers and its life."""
