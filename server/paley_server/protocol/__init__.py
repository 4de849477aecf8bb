"""The bodies of requests and replies. A field that is null counts as absent, and an unknown one is ignored."""
