"""From schemas, patterns and tools to the Lark grammar that the engine enforces. A bad one is refused here."""
