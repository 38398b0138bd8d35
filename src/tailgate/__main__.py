from tailgate.cli.main import main

main()
