from mirada.cli.main import main

main()
