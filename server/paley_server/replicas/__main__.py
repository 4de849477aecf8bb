"""Ray's own command, such as `ray start --head`, with no usage reporting and no dashboard process."""

from ray.scripts.scripts import main

from paley_server.compat import without_api_server

with without_api_server():
    main()
