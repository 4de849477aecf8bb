"""The subcommands of `paley` beside `serve`."""
