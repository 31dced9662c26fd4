from opcov.cli.app import main

main()
