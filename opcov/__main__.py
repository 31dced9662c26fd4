from opcov.cli import main

main()
