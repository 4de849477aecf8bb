from paley_server.cli import main

main()
