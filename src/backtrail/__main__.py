from backtrail.cli.main import main

main()
