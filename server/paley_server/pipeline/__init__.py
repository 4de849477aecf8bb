"""From a request to a prompt, and from the engine's tokens to the parts of a reply."""
