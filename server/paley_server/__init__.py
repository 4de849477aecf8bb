"""The `paley` command and the HTTP front end."""
