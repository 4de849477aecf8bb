"""Which tokens each step computes, and where they are cached. Only integers are handled here."""
