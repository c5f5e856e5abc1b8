from convflow.cli.main import main

main()
