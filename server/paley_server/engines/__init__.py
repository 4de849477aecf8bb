"""The front end's side of an engine, and the child process that runs one."""
