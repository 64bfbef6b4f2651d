from toolbound.cli import main

main()
